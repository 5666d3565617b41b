//! An image file as a model's input, prepared as `transformers` prepares it with Pillow.

mod decode;
mod resize;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use image::RgbImage;
use resize::{Filter, resize_and_crop};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tensorjack::{CoreError, Device, Tensor};
use tensorjack_files::read_json;

const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_SIDE: u32 = 8192;

/// From this size up, the ConvNeXt processor squeezes an image into the square and crops nothing.
const UNCROPPED_SIDE: u32 = 384;

fn read(path: &Path) -> Result<RgbImage> {
    let file = File::open(path)?;
    let mut bytes = Vec::new();
    // A pipe has no length to check beforehand.
    let fits = file.metadata()?.len() <= MAX_FILE_BYTES
        && file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 <= MAX_FILE_BYTES;
    ensure!(fits, "it is over the limit of {MAX_FILE_BYTES} bytes");
    decode::decode(&bytes)
}

/// Prepares image files for a model, to the bit as `transformers` does with Pillow.
///
/// It takes settings of your own, or those of a `ConvNextImageProcessor`, which is what ResNets come with.
#[derive(Debug, Clone)]
pub struct ImageProcessor {
    /// `None` leaves the size as it is.
    side: Option<u32>,
    /// `None` squeezes the whole image into the square.
    crop_share: Option<f64>,
    filter: Filter,
    scale: f64,
    mean: [f32; 3],
    deviation: [f32; 3],
}

impl ImageProcessor {
    /// Scales the shorter side to `side`, of up to 8,192, and crops a square from the middle. Levels
    /// from 0 to 1 then have `mean` taken off, and are divided by `deviation`.
    pub fn new(side: u32, mean: [f32; 3], deviation: [f32; 3]) -> tensorjack::Result<Self> {
        let is_sound = |(mean, deviation): (&f32, f32)| mean.is_finite() && deviation > 0.0;
        if !(1..=MAX_SIDE).contains(&side) || !mean.iter().zip(deviation).all(is_sound) {
            return Err(CoreError::invalid_config(format!(
                "expected a side of 1 to {MAX_SIDE}, finite means and deviations above 0, got {side}, {mean:?} and {deviation:?}"
            )));
        }
        Ok(Self {
            side: Some(side),
            crop_share: Some(1.0),
            filter: Filter::Bilinear,
            scale: 1.0 / 255.0,
            mean,
            deviation,
        })
    }

    /// Reads `preprocessor_config.json` in a model's folder.
    pub fn load(folder: impl AsRef<Path>) -> tensorjack::Result<Self> {
        let path = folder.as_ref().join("preprocessor_config.json");
        Self::parse(&read_json(&path)?)
            .map_err(|error| CoreError::invalid_config(format!("{}: {error:#}", path.display())))
    }

    /// The pixels of a JPEG or a PNG, as `[1, 3, height, width]`.
    pub fn pixels(&self, image: impl AsRef<Path>, device: &Device) -> tensorjack::Result<Tensor> {
        let path = image.as_ref();
        let decoded = read(path)
            .map_err(|error| CoreError::io(format!("cannot read {}: {error:#}", path.display())))?;
        self.prepare(decoded, device)
    }

    /// As [`pixels`](Self::pixels), from the contents of a file.
    pub fn decode(&self, bytes: &[u8], device: &Device) -> tensorjack::Result<Tensor> {
        let decoded = decode::decode(bytes)
            .map_err(|error| CoreError::io(format!("cannot read the image: {error:#}")))?;
        self.prepare(decoded, device)
    }

    fn prepare(&self, decoded: RgbImage, device: &Device) -> tensorjack::Result<Tensor> {
        let sized = self.resize(decoded);
        let shape = [1, 3, sized.height() as usize, sized.width() as usize];
        Tensor::from_vec(self.normalize(&sized), shape, device)
    }

    /// What a file leaves out has the value that `transformers` gives it.
    fn parse(json: &Value) -> Result<Self> {
        ensure!(json.is_object(), "expected a JSON object");
        let unsupported = |key: &str| anyhow!("{key} is {}, which is not supported", json[key]);
        for key in ["image_processor_type", "feature_extractor_type"] {
            if !get(json, key, "ConvNext".to_owned())?.starts_with("ConvNext") {
                bail!(unsupported(key));
            }
        }
        for key in ["do_center_crop", "do_pad", "default_to_square"] {
            ensure!(!get(json, key, false)?, unsupported(key));
        }
        let side = match &json["size"] {
            sizes @ Value::Object(_) => get(sizes, "shortest_edge", 0)?,
            _ => get(json, "size", UNCROPPED_SIDE)?,
        };
        ensure!((1..=MAX_SIDE).contains(&side), unsupported("size"));
        let crop_share = get(json, "crop_pct", 0.875)?;
        ensure!((0.01..=1.0).contains(&crop_share), unsupported("crop_pct"));

        let for_each_channel = |key: &str| match json[key].as_f64() {
            Some(all) => Ok([all as f32; 3]),
            None => get(json, key, [0.5; 3]),
        };
        let (mean, deviation) = if get(json, "do_normalize", true)? {
            (
                for_each_channel("image_mean")?,
                for_each_channel("image_std")?,
            )
        } else {
            ([0.0; 3], [1.0; 3])
        };
        ensure!(!deviation.contains(&0.0), unsupported("image_std"));
        Ok(Self {
            side: get(json, "do_resize", true)?.then_some(side),
            crop_share: (side < UNCROPPED_SIDE).then_some(crop_share),
            // Pillow's numbers for its filters.
            filter: match get(json, "resample", 3)? {
                1 => Filter::Lanczos,
                2 => Filter::Bilinear,
                3 => Filter::Bicubic,
                _ => bail!(unsupported("resample")),
            },
            scale: if get(json, "do_rescale", true)? {
                get(json, "rescale_factor", 1.0 / 255.0)?
            } else {
                1.0
            },
            mean,
            deviation,
        })
    }

    fn resize(&self, image: RgbImage) -> RgbImage {
        let Some(side) = self.side else {
            return image;
        };
        let size = if let Some(crop_share) = self.crop_share {
            let short = u64::from(image.width().min(image.height()));
            let new_short = (f64::from(side) / crop_share) as u64;
            [image.width(), image.height()].map(|len| new_short * u64::from(len) / short)
        } else {
            [side.into(); 2]
        };
        resize_and_crop(&image, size, side, self.filter)
    }

    /// The values of each channel in turn.
    fn normalize(&self, image: &RgbImage) -> Vec<f32> {
        let plane = |channel: usize| {
            image.pixels().map(move |pixel| {
                let scaled = (f64::from(pixel[channel]) * self.scale) as f32;
                (scaled - self.mean[channel]) / self.deviation[channel]
            })
        };
        (0..3).flat_map(plane).collect()
    }
}

/// Null counts as missing.
fn get<T: DeserializeOwned>(json: &Value, key: &str, default: T) -> Result<T> {
    let value = <Option<T> as serde::Deserialize>::deserialize(&json[key]);
    Ok(value.with_context(|| key.to_owned())?.unwrap_or(default))
}
