//! From a file's bytes to RGB pixels. Of an animation, the first frame counts.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, Rgb, RgbImage};

use crate::{Error, MOST_ASPECT_RATIO, MOST_DECODED_BYTES, MOST_FILE_BYTES, MOST_PIXELS};

fn format_of(bytes: &[u8]) -> Option<ImageFormat> {
    image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled)
}

/// Whether the bytes start as a picture's file does.
pub fn has_signature(bytes: &[u8]) -> bool {
    format_of(bytes).is_some()
}

impl From<ImageError> for Error {
    fn from(error: ImageError) -> Self {
        Self::Damaged(error.to_string().trim().replace('\n', " "))
    }
}

pub struct Header<'a> {
    decoder: Box<dyn ImageDecoder + 'a>,
    orientation: Orientation,
}

impl<'a> Header<'a> {
    /// Checks the limits, and allocates nothing for the pixels.
    pub fn read(bytes: &'a [u8]) -> Result<Self, Error> {
        if bytes.len() > MOST_FILE_BYTES {
            return Err(Error::TooManyBytes);
        }
        let format = format_of(bytes).ok_or(Error::UnknownFormat)?;
        let (mut reader, mut limits) =
            (ImageReader::with_format(Cursor::new(bytes), format), Limits::default());
        limits.max_alloc = Some(MOST_DECODED_BYTES);
        reader.limits(limits);
        let mut decoder = reader.into_decoder()?;
        let (width, height) = decoder.dimensions();
        if u64::from(width) * u64::from(height) > MOST_PIXELS {
            Err(Error::TooManyPixels(width, height))
        } else if decoder.total_bytes() > MOST_DECODED_BYTES {
            Err(Error::TooLargeDecoded(decoder.total_bytes()))
        } else if width.min(height) == 0 || width.max(height) > width.min(height) * MOST_ASPECT_RATIO {
            Err(Error::TooNarrow(width, height))
        } else if format == ImageFormat::Jpeg && !jpeg_has_its_end(bytes) {
            Err(Error::Damaged("the JPEG file is cut short".into()))
        } else {
            let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
            Ok(Self { decoder: Box::new(decoder), orientation })
        }
    }

    /// The width and the height, after any rotation that EXIF asks for.
    pub fn upright_size(&self) -> (u32, u32) {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let (width, height) = self.decoder.dimensions();
        let is_on_its_side =
            matches!(self.orientation, Rotate90 | Rotate90FlipH | Rotate270 | Rotate270FlipH);
        if is_on_its_side { (height, width) } else { (width, height) }
    }

    pub fn decode(self) -> Result<DynamicImage, Error> {
        Ok(DynamicImage::from_decoder(self.decoder)?)
    }

    pub fn upright_rgb(self) -> Result<RgbImage, Error> {
        let orientation = self.orientation;
        let mut image = DynamicImage::from(on_white(self.decode()?));
        image.apply_orientation(orientation);
        Ok(image.into_rgb8())
    }
}

/// Transparent pixels are often black, and would hide black text if the alpha channel were only dropped.
fn on_white(image: DynamicImage) -> RgbImage {
    if !image.has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
}

/// The decoder paints what a JPEG file lacks grey, so this looks for the end marker. It skips the segments before the
/// first scan, since a thumbnail there has an end of its own.
fn jpeg_has_its_end(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    let mut rest = &bytes[2..];
    while let &[0xff, marker @ ..=0xfe, high, low, ..] = rest
        && marker != START_OF_SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.array_windows().rev().any(|pair| *pair == [0xff, 0xd9])
}
