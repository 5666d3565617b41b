//! The operations that products are written in.

use std::ops::Range;

/// Stands for the largest code where codes are signed bytes.
pub(crate) const SIGNED: u8 = u8::MAX;

/// `std::array::from_fn` that is sure to be inlined, and so to have its caller's instructions.
#[inline(always)]
pub(crate) fn array<T: Copy, const N: usize>(element: impl Fn(usize) -> T) -> [T; N] {
    let mut all = [element(0); N];
    for (index, slot) in all.iter_mut().enumerate().skip(1) {
        *slot = element(index);
    }
    all
}

/// Lanes of 32 bits, each an integer, four bytes or an `f32`, as the operation has it.
///
/// A value proves that the processor has the instructions of its type. Only an [`Isa`] makes a first one.
pub(crate) trait Vector: Copy {
    const LANES: usize;

    /// A vector of this type with `bits` in every lane.
    fn like(self, bits: u32) -> Self;

    /// Four words for each lane, whose 16 bytes lie `stride` bytes after those of the lane before.
    ///
    /// # Safety
    /// Those bytes must be readable for every lane.
    unsafe fn gather(self, first: *const u8, stride: usize) -> [Self; 4];

    fn and(self, mask: u32) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, bits: u32) -> Self;
    fn shl(self, count: usize) -> Self;
    fn shr(self, count: usize) -> Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, factor: u32) -> Self;

    /// Replaces each byte, which must be below 16, with its entry in `table`.
    fn look_up(self, table: [i8; 16]) -> Self;

    /// From a signed integer.
    fn to_float(self) -> Self;

    /// From the `f16` in the low 16 bits.
    fn half_to_float(self) -> Self;

    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// Writes the first `LANES` of `out`.
    fn store(self, out: &mut [f32]);
}

/// What kernels of floats need of a [`Vector`] besides. Each load takes the first `LANES` of its values.
pub(crate) trait Floats: Vector {
    fn load_f16(self, bits: &[u16]) -> Self;
    fn load_u16(self, values: &[u16]) -> Self;

    /// The sums of each two neighbouring floats: this vector's, and then `other`'s.
    fn add_neighbours(self, other: Self) -> Self;

    /// Zero in place of each negative float. A NaN stays.
    fn rectified(self) -> Self;
}

/// An instruction set. A value proves that the processor has it.
pub(crate) trait Isa: Copy {
    type Vector: Floats;

    /// Whether 32 vectors fit in registers, rather than 16.
    const MANY_REGISTERS: bool;

    /// Whether [`products`](Self::products) takes all codes as unsigned, [`SIGNED`] ones too.
    const UNSIGNED_ONLY: bool = false;

    /// Compiles `body`, which must be inlined, with these instructions.
    fn enable<T>(self, body: impl FnOnce() -> T) -> T;

    fn splat(self, bits: u32) -> Self::Vector;

    /// The first `LANES` of `values`.
    fn load(self, values: &[f32]) -> Self::Vector;

    /// For each row, and each lane of `N` vectors: the row's start, plus over all `steps` the dot
    /// product of the lane's four `codes(step, vector)` with the four bytes of `rows[row][step]`.
    ///
    /// The rows' bytes are within ±127. Codes are from 0 to `most`, which is below 128, or [`SIGNED`].
    /// There are four steps or eight.
    fn products<const ROWS: usize, const N: usize>(
        self,
        most: u8,
        steps: Range<usize>,
        starts: [Self::Vector; ROWS],
        rows: [&[u32; 8]; ROWS],
        codes: impl Fn(usize, usize) -> Self::Vector,
    ) -> [[Self::Vector; N]; ROWS];

    #[inline(always)]
    fn lanes(self) -> usize {
        Self::Vector::LANES
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> Self::Vector {
        self.splat(value.to_bits())
    }
}

/// Passes each of `sums` through `dot(sum, codes, x)` once for each step of [`Isa::products`].
#[inline(always)]
pub(super) fn step_by_step<V: Vector, const ROWS: usize, const N: usize>(
    steps: Range<usize>,
    starts: [V; ROWS],
    rows: [&[u32; 8]; ROWS],
    codes: impl Fn(usize, usize) -> V,
    dot: impl Fn(V, V, V) -> V,
) -> [[V; N]; ROWS] {
    let mut sums = array(
        #[inline(always)]
        |row| [starts[row]; N],
    );
    for step in steps {
        let codes: [V; N] = array(
            #[inline(always)]
            |vector| codes(step, vector),
        );
        for row in 0..ROWS {
            let x = codes[0].like(rows[row][step]);
            for (sum, codes) in sums[row].iter_mut().zip(codes) {
                *sum = dot(*sum, codes, x);
            }
        }
    }
    sums
}
