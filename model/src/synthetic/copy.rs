//! Copies of small F32 models, with other metadata or with the arithmetic of a quantized one.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::Path;

use terrace_format::{GROUP_VALUES, Shape, TensorType, quantize_q8_0};

use crate::gguf::Header;
use crate::{Gguf, Tensor};

/// Writes the model `from` with its matrices in Q8_0, and lets `edit` change the metadata first.
pub fn write_quantized(from: &Path, to: &Path, edit: impl FnOnce(&mut Header)) -> io::Result<()> {
    write_copy(from, to, quantized, edit)
}

/// The same, with the tensors as they are.
pub fn write_edited(from: &Path, to: &Path, edit: impl FnOnce(&mut Header)) -> io::Result<()> {
    write_copy(from, to, |tensor| Ok((tensor.shape.ty, tensor.bytes()?)), edit)
}

fn write_copy(
    from: &Path,
    to: &Path,
    convert: impl Fn(&Tensor) -> crate::Result<(TensorType, Vec<u8>)>,
    edit: impl FnOnce(&mut Header),
) -> io::Result<()> {
    let gguf = Gguf::open(from).map_err(io::Error::other)?;
    let (mut header, mut data) = (gguf.metadata(), Vec::new());
    for name in gguf.tensor_names() {
        let tensor = gguf.tensor(name).map_err(io::Error::other)?;
        let (ty, bytes) = convert(&tensor).map_err(io::Error::other)?;
        header.add_tensor(name, ty, &tensor.dims);
        data.extend(bytes);
    }
    edit(&mut header);
    let mut writer = header.write_to(BufWriter::new(File::create(to)?))?;
    writer.append(&data)?;
    writer.finish().map(drop)
}

/// Quantizers leave vectors, biases and routers as they are.
fn quantized(tensor: &Tensor) -> crate::Result<(TensorType, Vec<u8>)> {
    let is_matrix = tensor.shape.rows > 1 && tensor.shape.cols.is_multiple_of(GROUP_VALUES);
    if !is_matrix || !tensor.name.ends_with(".weight") || tensor.name.contains("ffn_gate_inp") {
        return Ok((tensor.shape.ty, tensor.bytes()?));
    }
    let mut bytes = vec![0; Shape { ty: TensorType::Q8_0, ..tensor.shape }.bytes()];
    quantize_q8_0(&tensor.floats()?, &mut bytes);
    Ok((TensorType::Q8_0, bytes))
}
