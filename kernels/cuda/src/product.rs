//! Matrix products. Each kind that a model has is its own program, with its width and types compiled in.

use terrace_scalar::{ExpertLayout, Formats, SEGMENT_VALUES, Shape, TILE_ROWS, TensorType, codebooks};

use crate::args::{ExpertArgs, NARROW_TOKENS, ProjectArgs, WIDE_TILES, WIDE_TOKENS, Weights};
use crate::launch::launch;
use crate::{Kernels, Launch};

/// The forms of a product; see `device/product.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// For a window of one token only.
    Lone,
    Narrow,
    /// For quantized types only.
    Wide,
}

impl Form {
    /// A wide product has too few blocks to fill a card until there are many tokens.
    pub fn of_trunk(matrices: &[Shape], tokens: usize) -> Self {
        Self::choose(matrices, tokens, tokens > 48)
    }

    /// For tokens that each go to `used` of a layer's `experts`.
    pub fn of_experts(layout: &ExpertLayout, tokens: usize, used: usize, experts: usize) -> Self {
        Self::choose(&layout.shapes(), tokens, tokens * used > 6 * experts)
    }

    fn choose(matrices: &[Shape], tokens: usize, are_many: bool) -> Self {
        match tokens {
            1 => Self::Lone,
            _ if are_many && !matrices.iter().any(|shape| shape.ty.is_float()) => Self::Wide,
            _ => Self::Narrow,
        }
    }

    /// The most tokens that a block takes.
    pub fn tokens(self) -> usize {
        match self {
            Self::Lone => 1,
            Self::Narrow => NARROW_TOKENS,
            Self::Wide => WIDE_TOKENS,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Project,
    GateUp,
    Down,
}

impl Step {
    /// Its function, its arguments, and its kernels by `Form`.
    fn names(self) -> (&'static str, &'static str, &'static [&'static str]) {
        match self {
            Self::Project => ("project", "ProjectArgs", &["project_lone", "project_narrow", "project_wide"]),
            Self::GateUp => ("gate_up", "ExpertArgs", &["gate_up_lone", "gate_up_narrow", "gate_up_wide"]),
            Self::Down => ("down", "ExpertArgs", &["down_lone", "down_narrow", "down_wide"]),
        }
    }
}

/// What a program is compiled for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Product {
    step: Step,
    cols: usize,
    types: Vec<TensorType>,
}

impl Product {
    fn new(step: Step, matrices: &[Shape]) -> Self {
        let mut types: Vec<_> = matrices.iter().map(|shape| shape.ty).collect();
        types.sort();
        types.dedup();
        Self { step, cols: matrices[0].cols, types }
    }

    /// Of up to `MOST_MATRICES` matrices with one input.
    pub fn of_trunk(matrices: &[Shape]) -> Self {
        Self::new(Step::Project, matrices)
    }

    pub fn of_experts(layout: &ExpertLayout) -> [Self; 2] {
        [Self::new(Step::GateUp, &[layout.gate, layout.up]), Self::new(Step::Down, &[layout.down])]
    }

    pub(crate) fn kernel_names(&self) -> &'static [&'static str] {
        &self.step.names().2[..2 + usize::from(self.has_wide())]
    }

    fn has_wide(&self) -> bool {
        !self.types.iter().any(|ty| ty.is_float())
    }

    /// A block's tiles and warps. A warp that holds floats needs four times the registers.
    fn block(&self, form: Form) -> (usize, usize) {
        let segments = self.cols.div_ceil(SEGMENT_VALUES);
        let tiles = if self.step == Step::GateUp { 4 } else { (8 / segments).clamp(1, 4) };
        let most_warps = if self.has_wide() { 16 } else { 8 };
        match form {
            Form::Lone | Form::Narrow => {
                (tiles, tiles * segments.div_ceil(segments.div_ceil(most_warps / tiles)))
            }
            Form::Wide => (WIDE_TILES, WIDE_TILES),
        }
    }

    pub(crate) fn definitions(&self) -> Vec<(&'static str, String)> {
        let (tiles, warps) = self.block(Form::Narrow);
        let types: Vec<_> = self.types.iter().map(|ty| format!("TYPE({}, {})", ty.id(), ty.name())).collect();
        let mut definitions = vec![
            ("STEP", self.step.names().0.into()),
            ("ARGS", self.step.names().1.into()),
            ("COLS", self.cols.to_string()),
            ("TYPES", types.join(" ")),
            ("TYPE_COUNT", types.len().to_string()),
            ("HAS_WIDE", u8::from(self.has_wide()).to_string()),
            ("NARROW_TILES", tiles.to_string()),
            ("NARROW_WARPS", warps.to_string()),
            ("NARROW_BLOCKS", if self.has_wide() { (32 / warps).min(16) } else { 1 }.to_string()),
        ];
        if self.types.iter().any(|&ty| codebooks::are_used_by(ty)) {
            let declare =
                |(name, words)| format!("__device__ const u32 {name}_CODEBOOK[] = {{{}}};", list(words));
            definitions.push(("CODEBOOKS", codebooks::ALL.map(declare).concat()));
        }
        definitions
    }
}

fn list(words: &[u32]) -> String {
    words.iter().map(|word| format!("{word}u")).collect::<Vec<_>>().join(",")
}

impl Kernels {
    /// Panics unless the product was among those loaded.
    fn product<A>(&self, product: &Product, form: Form, rows: &[usize], height: usize, args: A) -> Launch<A> {
        let (tiles, warps) = product.block(form);
        let blocks = rows.iter().map(|rows| rows.div_ceil(TILE_ROWS * tiles)).sum();
        launch(self.products[product][form as usize], [blocks, height, 1], 32 * warps, args)
    }

    /// Takes each matrix with its address. `args` needs all but the matrices and the output's stride.
    pub fn project(&self, form: Form, matrices: &[(Shape, u64)], args: ProjectArgs) -> Launch<ProjectArgs> {
        let shapes: Vec<_> = matrices.iter().map(|&(shape, _)| shape).collect();
        let rows: Vec<_> = shapes.iter().map(|shape| shape.rows).collect();
        let args = ProjectArgs {
            matrices: std::array::from_fn(|i| {
                matrices.get(i).map(|&(shape, at)| Weights::new(shape, at)).unwrap_or_default()
            }),
            output_stride: rows.iter().sum::<usize>() as u32 * args.streams.max(1),
            ..args
        };
        self.product(
            &Product::of_trunk(&shapes),
            form,
            &rows,
            (args.tokens as usize).div_ceil(form.tokens()),
            args,
        )
    }

    /// Gate and up, then down. `items` is a guess at their number, and for a lone token a bound. `args` needs all but the matrices.
    pub fn experts(
        &self,
        form: Form,
        layout: &ExpertLayout,
        items: usize,
        args: ExpertArgs,
    ) -> [Launch<ExpertArgs>; 2] {
        let [gate, up, down] =
            std::array::from_fn(|i| Weights::new(layout.shapes()[i], layout.offsets[i] as u64));
        let [first, second] = Product::of_experts(layout);
        let hidden = args.hidden.only(Formats::of([layout.down.ty]));
        let args = ExpertArgs { gate, up, down, hidden, ..args };
        [
            self.product(&first, form, &[2 * layout.gate.rows], items.max(1), args),
            self.product(&second, form, &[layout.down.rows], items.max(1), args),
        ]
    }
}
