//! Checks the model's partial reads of weights against tiling and decoding a whole tensor at once.

use std::fs::File;

use tempfile::NamedTempFile;
use terrace_format::random::random_weights;
use terrace_format::{Shape, TensorType, dequantize, tile};
use terrace_model::synthetic::{Architecture, Mix, Synthetic, VOCAB};
use terrace_model::{Gguf, Model, Problem, Source};
use terrace_program::WeightId;

use crate::{reference_path, small, steps_of, written};

/// A model with every tensor type, matrices that take several reads, and a head whose last tile is partial.
fn model(architecture: Architecture) -> Model {
    let usual = Synthetic::new(architecture);
    Model::open(&written(
        Synthetic { mix: Mix::EveryType, hidden: 512, layers: 3, experts: 4, ..usual },
        |_| (),
    ))
    .unwrap()
}

#[test]
fn any_range_of_tiles_is_that_part_of_the_whole() {
    let model = model(Architecture::Qwen3Moe);
    for (id, source) in model.sources().weights.iter().enumerate() {
        let Source::Matrix(matrix) = source else { continue };
        let (tiles, tile_bytes) = (matrix.shape.tiles(), matrix.shape.tile_bytes());
        let mut whole = vec![0; matrix.shape.tiled_bytes()];
        tile(matrix.shape, &matrix.bytes().unwrap(), &mut whole);
        for range in [0..tiles, 0..1, tiles / 2..tiles, tiles..tiles] {
            let mut part = vec![0xff; range.len() * tile_bytes];
            model.read_weight(WeightId(id), range.start * tile_bytes, &mut part).unwrap();
            assert!(
                part == whole[range.start * tile_bytes..range.end * tile_bytes],
                "{} {range:?}",
                matrix.name
            );
        }
    }
}

#[test]
fn an_expert_is_its_three_matrices_tiled() {
    let model = model(Architecture::GraniteMoe);
    for (index, bank) in model.sources().banks.iter().enumerate() {
        let (experts, count) = (&bank.experts, model.spec().experts);
        for expert in 0..count {
            let matrices = [&experts.gate, &experts.up, &experts.down].map(|stack| {
                let whole = stack.bytes().unwrap();
                let (blocks, row_scales) = whole.split_at(stack.shape.bytes());
                [blocks, row_scales]
                    .map(|all| &all[expert * all.len() / count..][..all.len() / count])
                    .concat()
            });
            // What lies past the blob stays as it was.
            let [mut expected, mut blob] = [(); 2].map(|()| vec![0xff; experts.layout.bytes + 8]);
            experts.layout.tile(matrices.each_ref().map(Vec::as_slice), &mut expected);
            model.read_expert(index, expert, &mut blob).unwrap();
            assert!(blob == expected, "expert {expert} of bank {index}");
        }
    }
}

#[test]
fn an_embedding_is_its_row_times_the_scale() {
    let model = model(Architecture::GraniteMoe);
    let mut row = vec![0.0; 512];
    let table: Vec<_> =
        model.sources().embedding.floats().unwrap().iter().map(|value| value * 512f32.sqrt()).collect();
    for token in [0, 300, VOCAB - 1] {
        model.embed(token as u32, &mut row).unwrap();
        assert_eq!(row, table[token * 512..][..512]);
    }
    let error = model.embed(VOCAB as u32, &mut row).unwrap_err();
    assert!(matches!(error.problem, Problem::TokenOutOfRange { token: 515, vocab: 515 }));
}

#[test]
fn an_nvfp4_or_fp8_expert_is_its_blocks_times_its_own_scale() {
    for (ty, merged) in [(TensorType::NVFP4, false), (TensorType::NVFP4, true), (TensorType::F8E4M3, false)] {
        let settings = Synthetic { mix: Mix::All(ty), merged, ..small(Architecture::Qwen3Moe) };
        let model = Model::open(&written(settings, |_| ())).unwrap();
        let stack = &model.sources().banks[0].experts;
        let scales =
            model.gguf().tensor(&stack.up.name.replace("weight", "scale")).unwrap().floats().unwrap();
        assert!(scales.len() == 4 && scales[0] != scales[1]);
        for (expert, scale) in scales.into_iter().enumerate() {
            let [_, up, _] = stack.matrices(expert);
            let mut plain = vec![0.0; up.shape.rows * up.shape.cols];
            dequantize(ty, &up.bytes().unwrap()[..up.shape.bytes()], &mut plain);
            assert_eq!(up.floats().unwrap(), Vec::from_iter(plain.iter().map(|value| value * scale)));
        }
    }
}

#[test]
fn gemma_applies_its_experts_scales_once_in_the_router_or_in_the_down_matrices() {
    let original = Gguf::open(&reference_path("gemma4")).unwrap();
    for ty in [TensorType::F32, TensorType::F8E4M3, TensorType::NVFP4] {
        // The experts are made twice as wide, so that a row of a down matrix holds a block of NVFP4.
        let (mut header, mut data) = (original.metadata(), Vec::new());
        header.set("gemma4.expert_feed_forward_length", 64u32);
        for name in original.tensor_names() {
            let tensor = original.tensor(name).unwrap();
            let (ty, dims) = match name.splitn(3, '.').last() {
                Some("ffn_down_exps.weight") => (ty, vec![5, 64, 64]),
                Some("ffn_gate_up_exps.weight") => (TensorType::F32, vec![5, 128, 64]),
                _ => {
                    header.add_tensor(name, tensor.shape.ty, &tensor.dims);
                    data.extend(tensor.bytes().unwrap());
                    continue;
                }
            };
            header.add_tensor(name, ty, &dims);
            let shape = Shape { ty, rows: dims[0] * dims[1], cols: dims[2] };
            data.extend(&random_weights(shape, 1)[..shape.bytes()]);
        }
        let path = NamedTempFile::new().unwrap().into_temp_path();
        let mut writer = header.write_to(File::create(&path).unwrap()).unwrap();
        writer.append(&data).and_then(|()| writer.finish()).unwrap();

        let model = Model::open(&path).unwrap();
        let stage = model.spec().program.stage(0..2);
        let routes = steps_of!(stage.steps(terrace_program::PassKind::Main).unwrap(), Route);
        let in_router: Vec<_> = routes.iter().map(|route| route.rule.expert_scales.is_some()).collect();
        let in_matrices: Vec<_> =
            model.sources().banks.iter().map(|bank| bank.experts.down.scale_name().is_some()).collect();
        assert_eq!(
            (in_router, in_matrices),
            (vec![ty == TensorType::F32; 2], vec![ty != TensorType::F32; 2])
        );
    }
}
