//! From a file's bytes to RGB pixels, one picture at a time, and whatever a decoder makes of a damaged file.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use image::{DynamicImage, RgbImage};

use crate::Error;
use crate::header::Header;

/// Held for as long as a picture is in memory at its full size, so `MOST_DECODING_BYTES` bounds the whole process.
static DECODING: Mutex<()> = Mutex::new(());

thread_local! {
    static IS_READING: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread would be a damaged file's doing, and become an error. A panic hook may ignore it.
pub fn expects_panics() -> bool {
    IS_READING.get()
}

/// The decoders index out of bounds on some damaged files.
fn catching<T>(read: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    IS_READING.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(read));
    IS_READING.set(false);
    outcome.unwrap_or_else(|_| Err(Error::Damaged("its parts do not fit together".into())))
}

/// Reads the header only.
pub fn upright_size(bytes: &[u8]) -> Result<(u32, u32), Error> {
    catching(|| Ok(Header::read(bytes)?.upright_size()))
}

/// Decodes all of a file, to find any damage.
pub fn check(bytes: &[u8]) -> Result<(), Error> {
    let _turn = DECODING.lock().unwrap_or_else(PoisonError::into_inner);
    catching(|| Header::read(bytes)?.check())
}

/// `shrink` gets the picture upright and on white.
pub fn pixels(bytes: &[u8], shrink: impl FnOnce(RgbImage) -> Vec<u8>) -> Result<Vec<u8>, Error> {
    let _turn = DECODING.lock().unwrap_or_else(PoisonError::into_inner);
    let (orientation, image) = catching(|| {
        let header = Header::read(bytes)?;
        Ok((header.orientation, header.decode()?))
    })?;
    let mut image = DynamicImage::from(on_white(image));
    image.apply_orientation(orientation);
    Ok(shrink(image.into_rgb8()))
}

/// Transparent pixels are often black, and would hide black text if the alpha channel were only dropped.
fn on_white(image: DynamicImage) -> RgbImage {
    if !image.has_alpha() {
        return image.into_rgb8();
    }
    let (width, height, mut bytes) = (image.width(), image.height(), image.into_rgba8().into_raw());
    let pixels = bytes.len() / 4;
    for pixel in 0..pixels {
        let [red, green, blue, alpha] = bytes.as_chunks().0[pixel].map(u32::from);
        bytes.as_chunks_mut().0[pixel] =
            [red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    bytes.truncate(3 * pixels);
    bytes.shrink_to_fit();
    RgbImage::from_raw(width, height, bytes).expect("three bytes for each pixel")
}
