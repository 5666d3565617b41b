//! Image files to the bytes that Pillow reads from them.

use std::io::Cursor;
use std::panic::catch_unwind;

use anyhow::{Context, Result, bail, ensure};
use image::codecs::png::PngDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, Limits, RgbImage};
use libjpeg_turbo_rs::{Decoder, PixelFormat};

/// More than any camera makes.
const MAX_PIXELS: u64 = 1 << 28;

/// Decodes a JPEG or a PNG, turned upright and without its alpha channel.
pub(super) fn decode(bytes: &[u8]) -> Result<RgbImage> {
    tensorjack_files::refuse_lfs_pointer(bytes).map_err(anyhow::Error::msg)?;
    let (image, orientation) = match bytes {
        // The decoder panics on some malformed files.
        [0xff, 0xd8, ..] => catch_unwind(|| jpeg(bytes))
            .unwrap_or_else(|_| bail!("it is malformed"))
            .context("bad JPEG")?,
        [0x89, b'P', b'N', b'G', ..] => png(bytes).context("bad PNG")?,
        _ => bail!("it is not a JPEG or a PNG"),
    };
    let mut image = DynamicImage::from(image);
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

fn check_size(width: u64, height: u64) -> Result<()> {
    ensure!(
        (1..=MAX_PIXELS).contains(&(width * height)),
        "it is {width} by {height}, and an image may have from 1 to {MAX_PIXELS} pixels"
    );
    Ok(())
}

/// JPEG leaves a decoder free to be a level or two off, which `diff` would find. This one rounds as
/// libjpeg-turbo, and so Pillow, does.
fn jpeg(bytes: &[u8]) -> Result<(RgbImage, Orientation)> {
    let header = libjpeg_turbo_rs::probe(bytes)?;
    check_size(header.width as u64, header.height as u64)?;
    let is_cmyk = header.components == 4;
    let mut decoder = Decoder::new(bytes)?;
    decoder.set_output_format(if is_cmyk {
        PixelFormat::Cmyk
    } else {
        PixelFormat::Rgb
    });
    let decoded = decoder.decode_image()?;
    let levels = if is_cmyk {
        // A JPEG holds each ink inverted.
        let darken = |level, black| ((u32::from(level) * u32::from(black) + 127) / 255) as u8;
        let to_rgb = |&[c, m, y, k]: &[u8; 4]| [c, m, y].map(|level| darken(level, k));
        decoded.data.as_chunks().0.iter().flat_map(to_rgb).collect()
    } else {
        decoded.data
    };
    let image = RgbImage::from_raw(decoded.width as u32, decoded.height as u32, levels);
    let orientation = header.exif_orientation.and_then(Orientation::from_exif);
    Ok((
        image.context("its pixels do not fill its size")?,
        orientation.unwrap_or(Orientation::NoTransforms),
    ))
}

fn png(bytes: &[u8]) -> Result<(RgbImage, Orientation)> {
    let mut decoder = PngDecoder::with_limits(Cursor::new(bytes), Limits::default())?;
    let (width, height) = decoder.dimensions();
    check_size(width.into(), height.into())?;
    let orientation = decoder.orientation()?;
    let image = DynamicImage::from_decoder(decoder)?;
    if image.color().bytes_per_pixel() == image.color().channel_count() {
        return Ok((image.into_rgb8(), orientation));
    }
    // Of 16 bits Pillow keeps the upper 8, where `into_rgb8` would round.
    let wide = image.into_rgb16();
    let upper = |x, y| {
        wide.get_pixel(x, y)
            .0
            .map(|level| (level >> 8) as u8)
            .into()
    };
    Ok((RgbImage::from_fn(width, height, upper), orientation))
}
