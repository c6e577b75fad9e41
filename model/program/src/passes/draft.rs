//! Makes a stage's draft passes from the draft layer's steps. The layer takes a *hidden state* and the token after it,
//! and proposes the token after that. To propose further tokens it is run again, on its own hidden state.

use terrace_format::{Formats, Shape};
use terrace_ids::common_tokens;

use crate::steps::{Gather, HandOver, Input, InputSource, Logits, Project};
use crate::{Contents, Matrix, Operand, PassKind, Rows, Step, Tables, Value, ValueId};

pub(super) fn draft_passes(
    steps: &[Step],
    residual: ValueId,
    tables: &mut Tables,
) -> Vec<(PassKind, Vec<Step>)> {
    let hidden_of = |step: &Step| if let Step::MtpInput(input) = step { Some(input.hidden) } else { None };
    let hidden = steps.iter().find_map(hidden_of).unwrap_or(residual);

    let mut storing = through_last_cache(steps).to_vec();
    let out = add_output_rows(tables, tables[hidden].width());
    storing.extend([Step::from(Gather { input: hidden, out }), HandOver { input: out }.into()]);

    let after_hidden = if hidden == residual { 0 } else { after_writer(steps, hidden) };
    let mut drafting = vec![Input { source: InputSource::Residual, out: hidden }.into()];
    drafting.extend(&steps[after_hidden..]);
    if let Some(own) = own_hidden(&drafting, hidden == residual) {
        if let Contents::Activations { formats, .. } = &mut tables.values[own.0].contents {
            *formats = formats.union(Formats::FLOATS);
        }
        drafting.insert(after_writer(&drafting, own), HandOver { input: own }.into());
    }

    let common = with_common_tokens(&drafting, tables).map(|steps| (PassKind::DraftCommon, steps));
    [(PassKind::DraftKvOnly, storing), (PassKind::Draft, drafting)].into_iter().chain(common).collect()
}

/// The steps that later tokens depend on.
pub(super) fn through_last_cache(steps: &[Step]) -> &[Step] {
    let has_cache = |step: &Step| step.operands().iter().any(|operand| matches!(operand, Operand::Cache(_)));
    &steps[..steps.iter().rposition(has_cache).map_or(0, |last| last + 1)]
}

/// The draft layer's counterpart of the hidden state that it was given: its residual if that was the model's residual,
/// and otherwise its output matrix's input.
fn own_hidden(steps: &[Step], is_residual: bool) -> Option<ValueId> {
    steps.iter().rev().find_map(|step| match step {
        Step::Gather(gather) if is_residual => Some(gather.out),
        Step::Project(project) if !is_residual => Some(project.input),
        _ => None,
    })
}

/// The same steps with only the first rows of the output matrix. `None` unless they end with that matrix.
fn with_common_tokens(steps: &[Step], tables: &mut Tables) -> Option<Vec<Step>> {
    let [ref layer @ .., Step::Project(head), Step::Logits(logits)] = *steps else { return None };
    let rows = common_tokens(head.matrix.shape.rows);
    let (matrix, out) =
        (Matrix { shape: Shape { rows, ..head.matrix.shape }, ..head.matrix }, add_output_rows(tables, rows));
    Some([layer, &[Project { matrix, out, ..head }.into(), Logits { input: out, ..logits }.into()]].concat())
}

/// The index behind the first step that writes `value`.
fn after_writer(steps: &[Step], value: ValueId) -> usize {
    let writes = |step: &Step| step.operands().iter().any(|operand| operand.value_written() == Some(value));
    steps.iter().position(writes).expect("a step makes the value") + 1
}

fn add_output_rows(tables: &mut Tables, width: usize) -> ValueId {
    let contents = Contents::Activations { width, formats: Formats::FLOATS };
    tables.values.push(Value { rows: Rows::Outputs, contents });
    ValueId(tables.values.len() - 1)
}
