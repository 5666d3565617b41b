//! TensorBoard's event files: Protocol Buffers messages in TFRecord frames.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;
use tensorjack::Result;
use tensorjack_files::failed;

const SESSION_START: i32 = 1;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// Writes curves for `tensorboard --logdir`.
#[derive(Debug)]
#[doc(alias = "SummaryWriter")]
pub struct TensorBoard {
    path: PathBuf,
    file: BufWriter<File>,
}

impl TensorBoard {
    /// Starts a file in `folder`. TensorBoard then hides what earlier files there have from
    /// `first_step` on, so a resumed run's curves do not double back.
    pub fn create(folder: impl AsRef<Path>, first_step: usize) -> Result<Self> {
        let folder = folder.as_ref();
        let earlier = fs::create_dir_all(folder).and_then(|()| folder.read_dir());
        let earlier = earlier
            .map_err(|error| failed("create", folder, error))?
            .count();
        // Files are read in the order of their names.
        let path = folder.join(format!("events.out.tfevents.{}.{earlier:06}", now() as u64));
        let file = File::create_new(&path).map_err(|error| failed("create", &path, error))?;
        let mut log = Self {
            path,
            file: BufWriter::new(file),
        };
        let (file_version, session_log) = (
            Some("brain.Event:2".into()),
            Some(SessionLog {
                status: SESSION_START,
            }),
        );
        log.write(
            0,
            Event {
                file_version,
                ..Event::default()
            },
        )?;
        log.write(
            first_step,
            Event {
                session_log,
                ..Event::default()
            },
        )?;
        log.flush().map(|()| log)
    }

    /// Adds a point to the curve `tag`, such as `train/loss`.
    pub fn scalar(&mut self, tag: &str, step: usize, value: f64) -> Result<()> {
        let values = vec![Scalar {
            tag: tag.into(),
            simple_value: Some(value as f32),
        }];
        self.write(
            step,
            Event {
                summary: Some(Summary { values }),
                ..Event::default()
            },
        )
    }

    /// Lets TensorBoard see the points so far. Dropping does too, but cannot report a failure.
    pub fn flush(&mut self) -> Result<()> {
        self.file.flush().map_err(|error| self.failure(error))
    }

    fn write(&mut self, step: usize, event: Event) -> Result<()> {
        let message = Event {
            wall_time: now(),
            step: step as u64,
            ..event
        }
        .encode_to_vec();
        let length = (message.len() as u64).to_le_bytes();
        let frame = [
            &length[..],
            &checksum(&length),
            &message,
            &checksum(&message),
        ]
        .concat();
        self.file
            .write_all(&frame)
            .map_err(|error| self.failure(error))
    }

    fn failure(&self, error: io::Error) -> tensorjack::CoreError {
        failed("write", &self.path, error)
    }
}

/// TFRecord's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes)
        .rotate_right(15)
        .wrapping_add(0xa282_ead8)
        .to_le_bytes()
}

fn now() -> f64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs_f64()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected bytes are those of TensorBoard's own `RecordWriter` and `event_pb2`.
    #[test]
    fn a_point_is_framed_as_tensorboard_frames_it() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let mut log = TensorBoard::create(&folder, 0)?;
        let start = fs::read(&log.path)?.len();
        log.scalar("a/b", 300, 0.0)?;
        log.flush()?;
        let frame = fs::read(&log.path)?.split_off(start);
        let (head, rest) = frame.split_at(12);
        let (message, sum) = rest.split_at(rest.len() - 4);
        assert_eq!(head, [26, 0, 0, 0, 0, 0, 0, 0, 18, 155, 216, 45]);
        // The clock's 8 bytes come between.
        assert_eq!(
            [&message[..1], &message[9..]].concat(),
            [
                9, 16, 172, 2, 42, 12, 10, 10, 10, 3, 97, 47, 98, 21, 0, 0, 0, 0
            ]
        );
        assert_eq!(sum, checksum(message));
        Ok(())
    }
}
