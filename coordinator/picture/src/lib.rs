//! Pictures as clients send them, and as a vision tower takes them: decoded, upright, on white, and resized.

mod chunks;
mod decode;
mod header;
mod jpeg;
mod resize;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use terrace_ids::Grid;
use terrace_interface::{PictureHash, PixelSource};

pub use self::decode::{check, expects_panics};
pub use self::header::has_signature;
pub use self::resize::Sizing;

pub const MOST_FILE_BYTES: usize = 32 << 20;
/// A photo of 50 or 64 megapixels has fewer.
pub const MOST_PIXELS: u64 = 64 << 20;
/// So pictures with transparency or 16 bits may have fewer pixels.
pub const MOST_DECODED_BYTES: u64 = 3 * MOST_PIXELS;
/// With the decoder's own buffers. A progressive JPEG of 50 megapixels takes up to 450 MiB.
pub const MOST_DECODING_BYTES: u64 = 512 << 20;
/// Of the longer side to the shorter, as in transformers.
pub const MOST_ASPECT_RATIO: u32 = 200;

/// Each completes "the picture ...".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("is larger than the limit of {MOST_FILE_BYTES} bytes")]
    TooManyBytes,
    #[error("has {0} by {1} pixels, but the limit is {MOST_PIXELS} in all")]
    TooManyPixels(u32, u32),
    #[error("takes {0} bytes once decoded, but the limit is {MOST_DECODED_BYTES}")]
    TooLargeDecoded(u64),
    #[error("takes more memory to decode than the limit of {MOST_DECODING_BYTES} bytes")]
    TooLargeToDecode,
    #[error("has {0} by {1} pixels, but one side may be at most {MOST_ASPECT_RATIO} times the other")]
    TooNarrow(u32, u32),
    #[error("is not a PNG, JPEG, WebP or GIF file")]
    UnknownFormat,
    #[error("is damaged: {0}")]
    Damaged(String),
}

/// A picture's file, whose header is sound and within the limits.
#[derive(Debug)]
pub struct PictureFile {
    bytes: Bytes,
    pub hash: PictureHash,
    pub grid: Grid,
    token_pixels: usize,
}

impl PictureFile {
    /// Reads the header only.
    pub fn open(bytes: Bytes, sizing: Sizing) -> Result<Self, Error> {
        let (width, height) = decode::upright_size(&bytes)?;
        let digest = ring::digest::digest(&ring::digest::SHA256, &bytes);
        let hash = digest.as_ref().try_into().expect("SHA-256 gives 32 bytes");
        Ok(Self { bytes, hash, grid: sizing.grid(width, height), token_pixels: sizing.token_pixels })
    }

    pub fn check(&self) -> Result<(), Error> {
        check(&self.bytes)
    }

    pub fn file_bytes(&self) -> usize {
        self.bytes.len()
    }
}

impl PixelSource for PictureFile {
    fn pixels(&self) -> Result<Vec<u8>, terrace_interface::Error> {
        let (width, height) = (self.grid.columns * self.token_pixels, self.grid.rows * self.token_pixels);
        decode::pixels(&self.bytes, |image| resize::bicubic(image, width, height))
            .map_err(|error| terrace_interface::Error::Invalid(format!("a picture {error}")))
    }
}
