//! Products and MLPs of every tensor type, to the bit.

use terrace_format::random::random_weights;
use terrace_format::{Activation, ExpertLayout, GROUP_VALUES, Shape, TensorType, dequantize};
use terrace_program::ValueId;
use terrace_program::steps::InputSource;

use super::Case;
use super::maker::Maker;

/// More than a block of a card's GEMM takes. Smaller windows of the same tokens take its other forms.
const TOKENS: usize = 70;

/// The least length from `values` on that a row of this type can have.
fn row_length(ty: TensorType, values: usize) -> usize {
    values.next_multiple_of(ty.block_values().max(GROUP_VALUES))
}

/// Every type, with short segments and partial tiles. Widths are few, since a card compiles a kernel for each. The tall
/// ones fill a multiprocessor many times over.
pub fn matrix_shapes() -> Vec<Shape> {
    const SIZES: [(usize, usize); 7] =
        [(1, 32), (16, 32), (37, 288), (810, 288), (130, 640), (33, 2048), (165, 2336)];
    let shapes_of = |ty| SIZES.map(|(rows, cols)| Shape { ty, rows, cols: row_length(ty, cols) });
    TensorType::ALL.into_iter().flat_map(shapes_of).collect()
}

/// Every type alone, and in each position among other types; then each activation function, and biases.
pub fn expert_layouts() -> Vec<ExpertLayout> {
    let types = TensorType::ALL;
    let alone = types.map(|ty| [ty; 3]);
    let mixed = (0..types.len()).map(|first| [0, 1, 3].map(|step| types[(first + step) % types.len()]));
    let layout = |(index, [gate, up, down]): (usize, [TensorType; 3])| {
        let width = row_length(gate, row_length(up, [96, 288, 512][index % 3]));
        let hidden = row_length(down, [160, 32, 320, 64][index % 4]);
        ExpertLayout::new(
            Shape { ty: gate, rows: hidden, cols: width },
            Shape { ty: up, rows: hidden, cols: width },
            Shape { ty: down, rows: width, cols: hidden },
        )
    };
    let variants = [TensorType::Q8_0, TensorType::F32].into_iter().flat_map(|ty| {
        let with = |activation| ExpertLayout { activation, ..layout((0, [ty; 3])) };
        [
            with(Activation::Geglu),
            with(Activation::ClampedSwiglu).with_biases(),
            with(Activation::Swiglu).with_biases(),
        ]
    });
    let floats = [TensorType::F16, TensorType::BF16, TensorType::F32];
    alone.into_iter().chain(mixed).chain([floats]).enumerate().map(layout).chain(variants).collect()
}

/// The lengths of real models' rows that end in a short segment. The other sides are small, to save time.
fn real_widths() -> [ExpertLayout; 5] {
    let layout = |activation, ty, down, width, hidden| {
        let inward = Shape { ty, rows: hidden, cols: width };
        ExpertLayout {
            activation,
            ..ExpertLayout::new(inward, inward, Shape { ty: down, rows: width, cols: hidden })
        }
    };
    [
        layout(Activation::ClampedSwiglu, TensorType::MXFP4, TensorType::MXFP4, 2880, 32).with_biases(),
        layout(Activation::ClampedSwiglu, TensorType::MXFP4, TensorType::MXFP4, 32, 2880).with_biases(),
        layout(Activation::Geglu, TensorType::Q4K, TensorType::Q8_0, 2816, 32),
        layout(Activation::Geglu, TensorType::Q8_0, TensorType::Q5_0, 32, 704),
        layout(Activation::Geglu, TensorType::Q8_0, TensorType::Q8_0, 32, 2112),
    ]
}

fn with_input(tokens: usize, width: usize) -> (Maker, ValueId) {
    let mut maker = Maker::new(tokens, 32);
    let input = maker.random_input(InputSource::NgramRows, width);
    (maker, input)
}

fn product(shape: Shape) -> Case {
    let (mut maker, input) = with_input(TOKENS, shape.cols);
    let result = maker.times_random(input, shape.ty, shape.rows);
    maker.expect(format!("a product with {shape:?}"), result, 0.0)
}

fn mlp(layout: ExpertLayout) -> Case {
    let (mut maker, input) = with_input(TOKENS, layout.gate.cols);
    let mlp = maker.random_mlp(layout);
    let result = maker.feed_forward(input, mlp);
    maker.expect(format!("an MLP with {layout:?}"), result, 0.0)
}

/// Narrow integer sums would overflow first with each weight at its limit and each activation at ±127.
fn extreme_values(ty: TensorType) -> Case {
    // Runs of one byte push the weights to their limits. The ends of a block keep its scales finite.
    let shape = Shape { ty, rows: 256, cols: row_length(ty, 288) };
    let mut weights = random_weights(shape, 7);
    for (row, byte) in weights[..shape.bytes()].chunks_mut(shape.row_bytes()).zip(0..=u8::MAX) {
        for block in row.chunks_mut(ty.block_bytes()) {
            let (before, mut values) = (block.to_vec(), vec![0.0; ty.block_values()]);
            block[4..ty.block_bytes() - 2].fill(byte);
            if ty == TensorType::NVFP4 {
                // Every scale, beside the largest and the smallest.
                block[..4].copy_from_slice(&[byte, 126, 1, byte]);
            }
            dequantize(ty, block, &mut values);
            if !values.iter().all(|value| value.is_finite()) {
                block.copy_from_slice(&before);
            }
        }
    }
    let levels = [1.0, -1.0, 0.0, 1e-39, 1.0, -1.0];
    let (mut maker, input) = with_input(levels.len(), shape.cols);
    maker.prompts[0].inputs[InputSource::NgramRows as usize] = levels.map(|x| vec![x; shape.cols]).concat();
    let matrix = maker.matrix_of(shape, weights);
    let result = maker.project(input, matrix);
    maker.expect(format!("extreme values in {ty}"), result, 0.0)
}

/// Matrices of one input, which devices multiply in one go. The result is that of one of them.
fn fused(shown: usize) -> Case {
    let (mut maker, input) = with_input(300, 256);
    let matrices = [(TensorType::Q4K, 70), (TensorType::F16, 5), (TensorType::Q6K, 32)];
    let results = matrices.map(|(ty, rows)| maker.times_random(input, ty, rows));
    maker.expect(format!("product {shown} of three fused ones"), results[shown], 0.0)
}

/// One matrix times each third of a row, as in the MTP projection.
fn by_branch() -> Case {
    let (mut maker, input) = with_input(TOKENS, 3 * 288);
    let matrix = maker.random_matrix(Shape { ty: TensorType::Q8_0, rows: 40, cols: 288 });
    let result = maker.project(input, matrix);
    maker.expect("a product for each branch", result, 0.0)
}

/// Three fused products, of which the first has no bias.
fn biased(shown: usize) -> Case {
    let (mut maker, input) = with_input(TOKENS, 288);
    let results = [(16, false), (70, true), (5, true)].map(|(rows, has_bias)| {
        let matrix = maker.random_matrix(Shape { ty: TensorType::Q8_0, rows, cols: 288 });
        let bias = has_bias.then(|| maker.random_vector(rows));
        maker.project_with_bias(input, matrix, bias)
    });
    maker.expect(format!("product {shown} of three with biases"), results[shown], 0.0)
}

/// A matrix for each head of another product's result, as on both sides of latent attention.
fn by_head(ty: TensorType, heads: usize, head_rows: usize, cols: usize) -> Case {
    let mut maker = Maker::new(TOKENS, 32);
    let (input, shape) = (maker.random_rows(heads * cols), Shape { ty, rows: heads * head_rows, cols });
    let matrix = maker.random_matrix(shape);
    let result = maker.project_heads(input, matrix);
    maker.expect(format!("a product for each of {heads} heads with {shape:?}"), result, 0.0)
}

/// Each block's sum is past the range of f16, in which some engines keep it for the types with a minimum.
fn large_activations() -> Case {
    let (mut maker, input) = with_input(TOKENS, 256);
    for value in &mut maker.prompts[0].inputs[InputSource::NgramRows as usize] {
        *value = 3000.0 + 500.0 * *value;
    }
    let result = maker.times_random(input, TensorType::Q4K, 70);
    maker.expect("activations whose sums overflow f16", result, 0.0)
}

pub fn cases() -> Vec<Case> {
    let mut cases: Vec<_> = matrix_shapes().into_iter().map(product).collect();
    cases.extend(expert_layouts().into_iter().chain(real_widths()).map(mlp));
    cases.extend(TensorType::ALL.into_iter().filter(|ty| !ty.is_float()).map(extreme_values));
    cases.extend((0..3).map(fused).chain([by_branch()]));
    cases.extend((0..3).map(biased).chain([large_activations()]));
    cases.extend([by_head(TensorType::Q8_0, 3, 160, 192), by_head(TensorType::F16, 5, 48, 32)]);
    cases
}
