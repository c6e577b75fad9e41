//! The GGUF container: metadata and named tensors, in one file or split over several.

mod cursor;
mod file;
mod files;
mod record;
mod shard;
mod split;
mod tensor;
mod value;
mod writer;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use terrace_format::{Shape, TensorType, ggml_type_name};

pub use self::files::Files;
use self::shard::Shard;
pub use self::split::ShardName;
use self::tensor::Scales;
pub use self::tensor::Tensor;
pub use self::value::FromValue;
pub use self::writer::{Header, ToValue, Writer};
use crate::{Error, Problem, Result};

const MAGIC: &[u8] = b"GGUF";
const DEFAULT_ALIGNMENT: usize = 32;

/// The values of `tokenizer.ggml.token_type`.
pub mod token_type {
    pub const NORMAL: i32 = 1;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
}

#[derive(Debug)]
pub struct Gguf {
    /// The model's files, of which the first holds the metadata.
    shards: Vec<Arc<Shard>>,
    shard_of_tensor: BTreeMap<String, usize>,
}

impl Gguf {
    /// Opens a file, or the whole set if it is any shard of a split model.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_in(&mut Files::default(), path)
    }

    /// Like [`open`](Self::open), but takes the files that are in `files` from there, and adds the others.
    pub fn open_in(files: &mut Files, path: &Path) -> Result<Self> {
        let shard = files.open(path).and_then(Shard::read).map_err(|problem| problem.at(path))?;
        let shards = match shard.get::<u16>("split.count").map_err(|problem| problem.at(path))? {
            Some(count @ 2..) => open_set(files, path, count.into())?,
            _ => vec![shard],
        };
        let mut shard_of_tensor = BTreeMap::new();
        for (index, shard) in shards.iter().enumerate() {
            for name in shard.entries.keys() {
                if shard_of_tensor.insert(name.clone(), index).is_some() {
                    return Err(
                        Problem::Damaged(format!("tensor {name:?} is in two shards")).at(&shard.file.path)
                    );
                }
            }
        }
        Ok(Self { shards: shards.into_iter().map(Arc::new).collect(), shard_of_tensor })
    }

    /// The path of the file, or of the first shard.
    pub fn path(&self) -> &Path {
        &self.shards[0].file.path
    }

    /// A metadata value, as in `get::<Vec<&str>>("tokenizer.ggml.tokens")`. It is an error if the key
    /// holds another type.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.shards[0].get(key).map_err(|problem| self.error(problem))
    }

    /// Like [`get`](Self::get), for a key that must be there.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.error(Problem::MissingKey(key.to_owned())))
    }

    /// All keys with their values, for a file to be written.
    pub fn metadata(&self) -> Header {
        Header::with_metadata(self.shards[0].encoded_values().collect())
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.shards[0].keys()
    }

    pub fn tensor_names(&self) -> impl Iterator<Item = &str> {
        self.shard_of_tensor.keys().map(String::as_str)
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.shard_of_tensor.contains_key(name)
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let Some(&index) = self.shard_of_tensor.get(name) else {
            return Err(self.error(Problem::MissingTensor(name.to_owned())));
        };
        let (shard, entry) = (&self.shards[index], &self.shards[index].entries[name]);
        let ty = TensorType::from_id(entry.type_id).ok_or_else(|| {
            self.error(Problem::UnknownTensorType {
                tensor: name.to_owned(),
                found: ggml_type_name(entry.type_id).map_or_else(|| entry.type_id.to_string(), str::to_owned),
                supported: TensorType::ALL.map(TensorType::name).join(", "),
            })
        })?;
        let (rows, cols) = entry.rows_and_cols();
        Ok(Tensor {
            name: name.to_owned(),
            shape: Shape { ty, rows, cols },
            dims: entry.dims.clone(),
            runs: None,
            shard: shard.clone(),
            offset_bytes: shard.data_start + entry.offset_bytes,
            scales: if ty.has_row_scales() { self.scales(name, &entry.dims, rows)? } else { None },
        })
    }

    fn scales(&self, name: &str, dims: &[usize], rows: usize) -> Result<Option<Scales>> {
        let scale_name = name.strip_suffix(".weight").map(|stem| format!("{stem}.scale"));
        let Some(scale_name) = scale_name.filter(|name| self.has_tensor(name)) else { return Ok(None) };
        let tensor = self.tensor(&scale_name)?;
        let count = tensor.shape.rows * tensor.shape.cols;
        let matrices: usize = dims.iter().rev().skip(2).product();
        if count == 0 || count != 1 && count != matrices {
            let Tensor { name: tensor, dims: found, .. } = tensor;
            return Err(self.error(Problem::WrongShape { tensor, found, expected: vec![matrices] }));
        }
        Ok(Some(Scales {
            tensor: Arc::new(tensor),
            values: Arc::default(),
            rows_each: rows / count,
            first_row: 0,
        }))
    }

    pub(crate) fn error(&self, problem: Problem) -> Error {
        problem.at(self.path())
    }
}

fn open_set(files: &mut Files, any: &Path, count: usize) -> Result<Vec<Shard>> {
    let name = any.file_name().unwrap_or_default().to_string_lossy();
    let Some(set) = ShardName::parse(&name).filter(|set| set.count == count) else {
        let allowed = format!("like MODEL-00001-of-{count:05}.gguf, to find the others");
        return Err(Problem::unsupported("the name of this shard", format!("{name:?}"), allowed).at(any));
    };
    let mut open = |path: &Path, number: usize| {
        let shard = files.open(path).and_then(Shard::read).map_err(|problem| match problem {
            Problem::Missing => Problem::MissingShard { number, count },
            problem => problem,
        })?;
        if (shard.get("split.no")?, shard.get("split.count")?) != (Some(number - 1), Some(count)) {
            return Err(Problem::Damaged(format!(
                "the file is not shard {number} of {count}, as its name says"
            )));
        }
        Ok(shard)
    };
    let paths = (1..=count).map(|number| (any.with_file_name(set.sibling(number)), number));
    paths.map(|(path, number)| open(&path, number).map_err(|problem| problem.at(&path))).collect()
}
