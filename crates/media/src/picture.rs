//! Reads a picture's file. Its header is judged before any memory is taken for its pixels.

use std::io::Cursor;

use image::metadata::Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::{jpeg, webp};

/// More than a phone's 50 megapixels.
pub const PIXELS_MAX: usize = 64_000_000;
const SIDE_MAX: usize = 65_535;
/// For what a header holds beside sizes, such as a colour profile, which may be compressed.
const HEADER_BYTES_MAX: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum PictureError {
    #[error("it is not a PNG, JPEG, WebP or GIF file")]
    Format,
    #[error("its file is broken: {0:.200}")]
    Broken(String),
    #[error("it has {0} by {1} pixels, and the limit is {PIXELS_MAX} in all and {SIDE_MAX} on a side")]
    TooLarge(usize, usize),
    #[error("it has {0} by {1} pixels, and this model takes no side that is over {2} times the other")]
    TooNarrow(usize, usize, usize),
}

impl From<ImageError> for PictureError {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::Limits(_) => {
                Self::Broken("a frame is larger than its canvas, or its metadata is too long".into())
            }
            error => Self::Broken(error.to_string()),
        }
    }
}

/// The sides are those that it has once it is turned upright.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub width: usize,
    pub height: usize,
    /// The memory that [`check`] takes.
    pub decoding_bytes: usize,
}

/// Rows of red, green and blue.
#[derive(Clone)]
pub struct Pixels {
    pub width: usize,
    pub height: usize,
    pub rgb: Vec<u8>,
}

pub fn inspect(file: &[u8]) -> Result<Header, PictureError> {
    Ok(open(file)?.1)
}

/// Decodes it, only to see that it can be.
pub fn check(file: &[u8]) -> Result<(), PictureError> {
    let (decoder, _) = open(file)?;
    let mut values = vec![0; decoder.total_bytes() as usize];
    Ok(decoder.read_image(&mut values)?)
}

/// The first frame, turned as its EXIF says, over white.
pub fn decode(file: &[u8]) -> Result<Pixels, PictureError> {
    let (mut decoder, Header { width, height, .. }) = open(file)?;
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);
    if !picture.color().has_alpha() {
        return Ok(Pixels { width, height, rgb: picture.into_rgb8().into_raw() });
    }
    let mut rgb = Vec::with_capacity(3 * width * height);
    for &[red, green, blue, alpha] in picture.into_rgba8().as_chunks().0 {
        let over_white = |value: u8| 255 - (u32::from(255 - value) * u32::from(alpha) + 127) / 255;
        rgb.extend([red, green, blue].map(|value| over_white(value) as u8));
    }
    Ok(Pixels { width, height, rgb })
}

fn open(file: &[u8]) -> Result<(impl ImageDecoder, Header), PictureError> {
    let format = image::guess_format(file).map_err(|_| PictureError::Format)?;
    let file = match format {
        ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::Gif => file,
        ImageFormat::WebP => webp::container(file)?,
        _ => return Err(PictureError::Format),
    };
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    reader.limits(allowing(HEADER_BYTES_MAX));
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    let (mut width, mut height) = (width as usize, height as usize);
    if width.max(height) > SIDE_MAX || width * height > PIXELS_MAX {
        return Err(PictureError::TooLarge(width, height));
    }
    if width * height == 0 {
        return Err(PictureError::Broken("it has no pixels".into()));
    }
    let pixel_bytes = decoder.total_bytes() as usize;
    // Some decoders keep a copy of the file, and all of a picture's coefficients or planes, beside its pixels.
    let decoding_bytes = match format {
        ImageFormat::Jpeg => pixel_bytes + file.len() + jpeg::coefficient_bytes(file, [width, height])?,
        ImageFormat::WebP => {
            webp::check(file, [width, height])?;
            file.len() + if webp::is_animated(file) { 16 * width * height } else { 3 * pixel_bytes }
        }
        ImageFormat::Gif => {
            // A frame has a size of its own, which only this bounds.
            decoder.set_limits(allowing(decoder.total_bytes()))?;
            3 * pixel_bytes
        }
        _ => pixel_bytes,
    };
    if matches!(decoder.orientation()?, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH) {
        (width, height) = (height, width);
    }
    Ok((decoder, Header { width, height, decoding_bytes }))
}

fn allowing(bytes: u64) -> Limits {
    let mut limits = Limits::default();
    limits.max_alloc = Some(bytes);
    limits
}
