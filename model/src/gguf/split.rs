//! The names of a split model's files: `STEM-00002-of-00003.gguf`.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardName<'a> {
    pub stem: &'a str,
    /// Counts from 1.
    pub number: usize,
    pub count: usize,
}

impl<'a> ShardName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let shard = Self { stem, number: number.parse().ok()?, count: count.parse::<u16>().ok()?.into() };
        ((1..=shard.count).contains(&shard.number) && shard.sibling(shard.number) == name).then_some(shard)
    }

    /// The name of the set's shard `number`.
    pub fn sibling(&self, number: usize) -> String {
        format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count)
    }
}
