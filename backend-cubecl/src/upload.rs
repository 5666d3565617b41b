//! Moving a tensor from the host to the device.

use tensorjack::{DType, Layout, Result};

use crate::device::{Array, Gpu};
use crate::fusion::{self, View};

/// CubeCL copies what it uploads three times on the host, so a larger tensor goes in pieces.
const MOST_AT_ONCE: usize = 16 << 20;
/// Small enough to fit beside a tensor that nearly fills the device.
const PIECE_BYTES: usize = 4 << 20;

/// An array of rank 1 that holds `bytes`.
pub(crate) fn upload(gpu: &Gpu, bytes: &[u8], dtype: DType) -> Result<Array> {
    if bytes.len() <= MOST_AT_ONCE {
        return gpu.upload(bytes, dtype);
    }
    let whole = gpu.unpooled(bytes.len() / dtype.size(), dtype)?;
    // To the counters, an upload launches nothing and takes no more than its tensor.
    let gpu = gpu.uncounted();
    for (index, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
        let piece = gpu.upload(piece, dtype)?;
        let place = Layout::strided(piece.layout.dims(), index * (PIECE_BYTES / dtype.size()));
        fusion::write_into(&gpu, View::of(&piece), &whole.viewed(place))?;
    }
    Ok(whole)
}
