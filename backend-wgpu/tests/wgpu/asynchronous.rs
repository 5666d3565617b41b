//! The calls that a browser needs, which work anywhere.

use tensorjack::{CoreError, DeviceConfig, Result, Tensor, get_device, get_device_async};
use tensorjack_cubecl::cubecl::future::block_on;

async fn check() -> Result<()> {
    let config = DeviceConfig::new().with_backend("wgpu");
    assert_eq!(get_device_async(&config).await?, get_device(&config)?);
    let device = super::own_device().unwrap();
    let x = Tensor::from_vec(vec![1_f32, 2.0, 3.0, 4.0], [2, 2], &device)?;
    assert_eq!(
        x.matmul(&x)?.transpose(0, 1)?.to_vec_async::<f32>().await?,
        [7.0, 15.0, 10.0, 22.0]
    );
    assert!(x.to_vec_async::<i32>().await.is_err());

    let past_the_end = || x.index_select(0, &Tensor::from_vec(vec![2_u32], [1], &device)?);
    let read = past_the_end()?.to_bytes_async().await;
    assert!(matches!(read, Err(CoreError::IndexOutOfRange { .. })));
    let _unread = past_the_end()?;
    assert!(matches!(
        device.synchronize_async().await,
        Err(CoreError::IndexOutOfRange { .. })
    ));
    device.synchronize_async().await
}

#[test]
fn awaiting_gives_the_values_and_errors_of_waiting() {
    // Executors with several threads need this.
    fn sendable<T: Send>(future: T) -> T {
        future
    }
    if super::own_device().is_some() {
        block_on(sendable(check())).unwrap();
    }
}
