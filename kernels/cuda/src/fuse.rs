//! The peepholes: runs of steps that a card does in fewer kernels than it would one by one.

use terrace_format::Shape;
use terrace_program::passes::{is_read_by, leading_projections};
use terrace_program::steps::{
    AddResidual, Attention, Combine, Experts, FeedForward, Gather, HandOver, Norm, Project, Route,
};
use terrace_program::{StageProgram, Step, ValueId};

/// One step, or several that are fused.
pub(crate) enum Op {
    Projections(Vec<Project>),
    NormAndProjections(Norm, Vec<Project>),
    ProjectOntoResidual(Project, AddResidual),
    Residual(ResidualUpdate),
    /// With the step that makes its picks, and an MLP of the same input that runs beside the routed experts.
    Experts {
        route: Option<Route>,
        experts: Box<Experts>,
        shared: Option<FeedForward>,
    },
    /// Attention whose result nothing reads.
    StoreHeads(Attention),
    Alone(Step),
}

/// The steps that `update_residual` does, in this order. Each takes the result of the one before.
#[derive(Clone, Copy, Default)]
pub(crate) struct ResidualUpdate {
    pub combine: Option<Combine>,
    pub add: Option<AddResidual>,
    pub gather: Option<Gather>,
    pub norm: Option<Norm>,
    pub hand_over: Option<HandOver>,
}

/// Cuts a pass into ops, each with its steps.
pub(crate) fn fuse<'a>(program: &StageProgram, mut steps: &'a [Step]) -> Vec<(Op, &'a [Step])> {
    let mut ops = Vec::new();
    while let [first, after @ ..] = steps {
        let peepholes =
            [project_onto_residual, projections, norm_and_projections, residual_update, experts, store_heads];
        let (op, rest) = peepholes
            .iter()
            .find_map(|peephole| peephole(program, steps))
            .unwrap_or((Op::Alone(*first), after));
        ops.push((op, &steps[..steps.len() - rest.len()]));
        steps = rest;
    }
    ops
}

/// An op that the steps start with, and the steps after it.
type Match<'a> = Option<(Op, &'a [Step])>;

/// Whether nothing reads the value once `rest` begins.
fn is_dead(program: &StageProgram, rest: &[Step], value: ValueId) -> bool {
    program.carried != Some(value) && !is_read_by(rest, value)
}

fn project_onto_residual<'a>(program: &StageProgram, steps: &'a [Step]) -> Match<'a> {
    let [Step::Project(project), Step::AddResidual(add), rest @ ..] = steps else { return None };
    let is_one_product =
        program.tables[project.out].width() == project.matrix.shape.rows && project.heads == 1;
    let fits =
        add.result == project.out && add.residual != project.input && is_one_product && add.gain == 1.0;
    (fits && is_dead(program, rest, project.out)).then_some((Op::ProjectOntoResidual(*project, *add), rest))
}

fn projections<'a>(_: &StageProgram, steps: &'a [Step]) -> Match<'a> {
    let group = leading_projections(steps);
    let rest = &steps[group.len()..];
    (!group.is_empty()).then_some((Op::Projections(group), rest))
}

/// Whether products of these matrices can do the norm of one token, whose row a block then keeps in shared memory.
pub(crate) fn can_norm(matrices: &[Shape]) -> bool {
    matrices.iter().all(|shape| shape.ty.is_float() && shape.cols <= 8192)
}

/// The normed rows must outlast the op, which is what gives them a place in the scratch memory.
fn norm_and_projections<'a>(program: &StageProgram, steps: &'a [Step]) -> Match<'a> {
    let [Step::Norm(norm), after @ ..] = steps else { return None };
    let group = leading_projections(after);
    let (first, rest) = (group.first()?, &after[group.len()..]);
    let is_one_row = [first.matrix.shape.cols, program.tables[norm.out].width()] == [norm.norm.size; 2];
    let fits = first.input == norm.out && first.heads == 1 && is_one_row && !is_dead(program, rest, norm.out);
    (fits && can_norm(&Vec::from_iter(group.iter().map(|step| step.matrix.shape))))
        .then_some((Op::NormAndProjections(*norm, group), rest))
}

fn residual_update<'a>(program: &StageProgram, steps: &'a [Step]) -> Match<'a> {
    let (mut update, mut rest) = (ResidualUpdate::default(), steps);
    if let [Step::Combine(combine), after @ ..] = rest {
        (update.combine, rest) = (Some(*combine), after);
        let is_added = matches!(rest, [Step::AddResidual(add), after @ ..] if add.result == combine.out && is_dead(program, after, combine.out));
        if !is_added {
            return Some((Op::Residual(update), rest));
        }
    }
    // The value that the kernel has in its registers.
    let mut held = None;
    if let [Step::AddResidual(add), after @ ..] = rest {
        (update.add, held, rest) = (Some(*add), Some(add.residual), after);
    }
    // The kernel then adds to the outputs' rows alone, so the others must be of no further use.
    if let [Step::Gather(gather), after @ ..] = rest
        && held.is_none_or(|held| held == gather.input && is_dead(program, after, held))
    {
        (update.gather, held, rest) = (Some(*gather), Some(gather.out), after);
    }
    let is_held = |input| held.is_none_or(|held| held == input);
    let spans_a_branch =
        |norm: &Norm| update.add.is_none_or(|add| add.branches * norm.norm.size == norm.norm.weights.len);
    match rest {
        [Step::Norm(norm), after @ ..] if is_held(norm.input) && spans_a_branch(norm) => {
            (update.norm, rest) = (Some(*norm), after)
        }
        [Step::HandOver(step), after @ ..] if is_held(step.input) => {
            (update.hand_over, rest) = (Some(*step), after)
        }
        _ => {}
    }
    (rest.len() < steps.len()).then_some((Op::Residual(update), rest))
}

fn experts<'a>(_: &StageProgram, steps: &'a [Step]) -> Match<'a> {
    let (route, experts, rest) = match *steps {
        [Step::Route(route), Step::Experts(experts), ref rest @ ..] if route.out == experts.picks => {
            (Some(route), experts, rest)
        }
        [Step::Experts(experts), ref rest @ ..] => (None, experts, rest),
        _ => return None,
    };
    Some(match *rest {
        [Step::FeedForward(shared), ref rest @ ..] if shared.input == experts.input => {
            (Op::Experts { route, experts: Box::new(experts), shared: Some(shared) }, rest)
        }
        _ => (Op::Experts { route, experts: Box::new(experts), shared: None }, rest),
    })
}

fn store_heads<'a>(program: &StageProgram, steps: &'a [Step]) -> Match<'a> {
    let [Step::Attention(step), rest @ ..] = steps else { return None };
    is_dead(program, rest, step.out).then_some((Op::StoreHeads(*step), rest))
}
