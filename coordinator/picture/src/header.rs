//! What a file's header says, checked against the limits before anything is allocated for its pixels.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::{
    Error, MOST_ASPECT_RATIO, MOST_DECODED_BYTES, MOST_DECODING_BYTES, MOST_FILE_BYTES, MOST_PIXELS,
};
use crate::{chunks, jpeg};

fn format_of(bytes: &[u8]) -> Option<ImageFormat> {
    image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled)
}

/// Whether the bytes start as a picture's file does.
pub fn has_signature(bytes: &[u8]) -> bool {
    format_of(bytes).is_some()
}

impl From<ImageError> for Error {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::Limits(_) => Self::TooLargeToDecode,
            _ => Self::Damaged(error.to_string().trim().replace('\n', " ")),
        }
    }
}

pub struct Header<'a> {
    decoder: Box<dyn ImageDecoder + 'a>,
    /// The file, if it is a JPEG.
    jpeg: Option<&'a [u8]>,
    pub orientation: Orientation,
}

impl<'a> Header<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self, Error> {
        if bytes.len() > MOST_FILE_BYTES {
            return Err(Error::TooManyBytes);
        }
        let (format, file_bytes) = (format_of(bytes).ok_or(Error::UnknownFormat)?, bytes.len() as u64);
        if format == ImageFormat::Png {
            // Its decoder reserves a row before it tells the size.
            chunks::png_size(bytes).map(checked_pixels).transpose()?;
        }
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        // Room for copies of the metadata and for a row. A colour profile that inflates to more is skipped.
        reader.limits(allowing(3 * file_bytes + (2 << 20)));
        let mut decoder = reader.into_decoder()?;
        let pixels = checked_pixels(decoder.dimensions())?;
        if decoder.total_bytes() > MOST_DECODED_BYTES {
            return Err(Error::TooLargeDecoded(decoder.total_bytes()));
        }
        let mut buffer_bytes = 0;
        let orientation = match format {
            ImageFormat::Jpeg => {
                buffer_bytes =
                    jpeg::buffer_bytes(bytes, pixels).ok_or(Error::Damaged("it has no scan".into()))?;
                decoder.orientation().ok()
            }
            ImageFormat::WebP => {
                buffer_bytes = chunks::webp_buffer_bytes(bytes, pixels);
                chunks::webp_exif(bytes).and_then(orientation)
            }
            ImageFormat::Png => chunks::png_exif(bytes).and_then(orientation),
            _ => None,
        };
        // Decoders copy the file, and its metadata again. GIF's alone keeps to a limit, for its frame.
        let spare_bytes =
            MOST_DECODING_BYTES.checked_sub(decoder.total_bytes() + buffer_bytes + 2 * file_bytes);
        decoder.set_limits(allowing(spare_bytes.ok_or(Error::TooLargeToDecode)?))?;
        Ok(Self {
            decoder: Box::new(decoder),
            jpeg: (format == ImageFormat::Jpeg).then_some(bytes),
            orientation: orientation.unwrap_or(Orientation::NoTransforms),
        })
    }

    /// The width and the height, after any rotation that EXIF asks for.
    pub fn upright_size(&self) -> (u32, u32) {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let (width, height) = self.decoder.dimensions();
        let is_on_its_side =
            matches!(self.orientation, Rotate90 | Rotate90FlipH | Rotate270 | Rotate270FlipH);
        if is_on_its_side { (height, width) } else { (width, height) }
    }

    /// Of an animation, the first frame counts.
    pub fn decode(self) -> Result<DynamicImage, Error> {
        Ok(DynamicImage::from_decoder(self.decoder)?)
    }

    /// Decodes all of the file, to find any damage.
    pub fn check(self) -> Result<(), Error> {
        match self.jpeg {
            Some(file) => {
                jpeg::check(file).map_err(|error| Error::Damaged(error.to_string().replace('"', "")))
            }
            None => self.decode().map(drop),
        }
    }
}

fn allowing(bytes: u64) -> Limits {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(bytes);
    limits
}

fn checked_pixels((width, height): (u32, u32)) -> Result<u64, Error> {
    match u64::from(width) * u64::from(height) {
        0 => Err(Error::Damaged("it has no pixels".into())),
        pixels if pixels > MOST_PIXELS => Err(Error::TooManyPixels(width, height)),
        _ if width.max(height) > width.min(height) * MOST_ASPECT_RATIO => {
            Err(Error::TooNarrow(width, height))
        }
        pixels => Ok(pixels),
    }
}

/// Some programs copy JPEG's prefix along with the data.
fn orientation(exif: &[u8]) -> Option<Orientation> {
    Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif))
}
