//! The application's side: it picks a backend, here one that has no gradient code.

use tensorjack::{DType, Result};
use train_small::{spirals, train};

#[test]
fn it_learns_on_a_backend_that_has_only_the_primitives() -> Result<()> {
    let device = minimal_backend::device()?;
    let (points, labels) = spirals(256, 1, &device)?;
    let model = train(&points, &labels, 200)?;

    let (unseen, answers) = spirals(200, 2, &device)?;
    let right = model.forward(&unseen)?.argmax(1, false)?.eq(&answers)?;
    let accuracy: f32 = right.cast(DType::F32)?.mean_all()?.item()?;
    assert!(accuracy > 0.95, "the accuracy is {accuracy}");
    Ok(())
}
