//! Each quantized format, described once: as runs of 32 small integers under scales.
//!
//! A description reads one block from each of a vector's lanes, which are rows of weights. Every
//! kernel and every instruction set is compiled from it.

use std::marker::PhantomData;

use tensorjack::quant::{IQ4_LEVELS, MXFP4_LEVELS, QuantFormat};

use crate::simd::{SIGNED, Vector, array};

/// 32 weights of each lane, each `scale * (code - BIAS) + offset`.
#[derive(Clone, Copy)]
pub(super) struct Run<V> {
    /// Four to a word.
    pub(super) codes: [V; 8],
    /// One for each group.
    pub(super) scales: [V; 2],
    pub(super) offsets: [V; 2],
}

/// What multiplying needs to know of a format's runs. Formats that agree in it share a kernel.
pub(super) trait Kind {
    /// No code is larger. Codes are signed bytes if it is [`SIGNED`].
    const MOST: u8;
    /// How many groups of a run have their own scale and offset: one or two.
    const GROUPS: usize;
    /// Whether there are offsets. Then there is no bias.
    const OFFSETS: bool;
    /// The words of a run that are in use.
    const WORDS: usize = 8 + Self::GROUPS * if Self::OFFSETS { 2 } else { 1 };
}

pub(super) struct Runs<const MOST: u8, const GROUPS: usize, const OFFSETS: bool>;

impl<const MOST: u8, const GROUPS: usize, const OFFSETS: bool> Kind
    for Runs<MOST, GROUPS, OFFSETS>
{
    const MOST: u8 = MOST;
    const GROUPS: usize = GROUPS;
    const OFFSETS: bool = OFFSETS;
}

/// A block format whose weights are small integers.
pub(super) trait Format: Sized {
    type Kind: Kind;
    const FORMAT: QuantFormat;
    const BIAS: u8;
    const BYTES: usize = Self::FORMAT.block_bytes();
    const RUNS: usize = Self::FORMAT.block_len() / 32;

    /// Calls `each` with the index and the contents of every run of a block.
    fn runs<V: Vector>(block: Block<'_, V, Self>, each: impl FnMut(usize, Run<V>));
}

/// A block of format `F` in each lane.
pub(super) struct Block<'a, V, F> {
    like: V,
    bytes: &'a [u8],
    stride: usize,
    format: PhantomData<F>,
}

/// A loop that is sure to be unrolled, so that its shifts and offsets are constants.
macro_rules! unrolled {
    (for $index:ident in [$($value:literal),*] $body:block) => {
        $({
            let $index: usize = $value;
            $body
        })*
    };
}

/// A mask of the low `bits` of each byte.
const fn low(bits: usize) -> u32 {
    0x0101_0101 * ((1 << bits) - 1)
}

impl<'a, V: Vector, F: Format> Block<'a, V, F> {
    /// The blocks that start `stride` bytes apart in `bytes`.
    #[inline(always)]
    pub(super) fn new(like: V, bytes: &'a [u8], stride: usize) -> Self {
        assert!(stride <= bytes.len() && (V::LANES - 1) * stride + F::BYTES <= bytes.len());
        Self {
            like,
            bytes,
            stride,
            format: PhantomData,
        }
    }

    /// The four words from byte `at`.
    #[inline(always)]
    fn words(&self, at: usize) -> [V; 4] {
        assert!(at + 16 <= F::BYTES);
        // SAFETY: the 16 bytes lie in a block, and `new` checked that every lane has a whole one.
        unsafe { self.like.gather(self.bytes.as_ptr().add(at), self.stride) }
    }

    /// The eight words from byte `at`.
    #[inline(always)]
    fn eight_words(&self, at: usize) -> [V; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.words(at), self.words(at + 16));
        [a, b, c, d, e, f, g, h]
    }

    /// The low halves of 16 bytes, then their high halves.
    #[inline(always)]
    fn nibbles(&self, at: usize) -> [V; 8] {
        let words = self.words(at);
        array(
            #[inline(always)]
            |word| words[word % 4].shr(word / 4 * 4).and(low(4)),
        )
    }

    /// Nibbles as codes into a table.
    #[inline(always)]
    fn levels(&self, at: usize, table: [i8; 16]) -> [V; 8] {
        let codes = self.nibbles(at);
        array(
            #[inline(always)]
            |word| codes[word].look_up(table),
        )
    }

    /// Nibbles, with a fifth bit each from the word `high`.
    #[inline(always)]
    fn five_bits(&self, at: usize, high: V) -> [V; 8] {
        let codes = self.nibbles(at);
        // The factor copies each of four bits to bit 4 of its own byte.
        array(
            #[inline(always)]
            |word| {
                codes[word].or(high
                    .shr(4 * word)
                    .and(15)
                    .times(0x0204_0810)
                    .and(0x1010_1010))
            },
        )
    }

    /// The runs of `Q4_K` and `Q5_K`, whose nibbles start at `at`, under six-bit scales and offsets.
    #[inline(always)]
    fn six_bit_runs(
        &self,
        at: usize,
        fifth_bits: Option<[V; 8]>,
        mut each: impl FnMut(usize, Run<V>),
    ) {
        let [halves, scales, offsets, rest] = self.words(0);
        let (scale, offset) = (halves.half_to_float(), negated_high_half(halves));
        unrolled!(for half in [0, 1] {
            let [scales, offsets] = if half == 0 {
                [scales.and(low(6)), offsets.and(low(6))]
            } else {
                [
                    rest.and(low(4)).or(scales.shr(2).and(low(2) << 4)),
                    rest.shr(4).and(low(4)).or(offsets.shr(2).and(low(2) << 4)),
                ]
            };
            unrolled!(for pair in [0, 1] {
                let words = self.eight_words(at + 64 * half + 32 * pair);
                unrolled!(for nibble in [0, 1] {
                    let (byte, mut codes) = (2 * pair + nibble, fields(words, 4 * nibble, 4));
                    if let Some(high) = fifth_bits {
                        codes = stacked(codes, 4, fields(high, 4 * half + byte, 1));
                    }
                    let run = Run {
                        codes,
                        scales: [number(scales, 8 * byte, 8, 0).mul(scale); 2],
                        offsets: [number(offsets, 8 * byte, 8, 0).mul(offset); 2],
                    };
                    each(4 * half + byte, run);
                });
            });
        });
    }
}

/// The field of `bits` from bit `first` of every byte.
#[inline(always)]
fn fields<V: Vector>(words: [V; 8], first: usize, bits: usize) -> [V; 8] {
    array(
        #[inline(always)]
        |word| words[word].shr(first).and(low(bits)),
    )
}

/// Codes of `bits` with the fields of `high` above them.
#[inline(always)]
fn stacked<V: Vector>(codes: [V; 8], bits: usize, high: [V; 8]) -> [V; 8] {
    array(
        #[inline(always)]
        |word| codes[word].or(high[word].shl(bits)),
    )
}

/// The field of `bits` from bit `first` of a word, less `bias`, as a float.
#[inline(always)]
fn number<V: Vector>(word: V, first: usize, bits: usize, bias: u32) -> V {
    let field = word.shr(first).and((1 << bits) - 1);
    field.plus(word.like(bias.wrapping_neg())).to_float()
}

#[inline(always)]
fn negated_high_half<V: Vector>(word: V) -> V {
    word.shr(16).xor(0x8000).half_to_float()
}

/// A run with a scale for each group, and no offset.
#[inline(always)]
fn scaled<V: Vector>(codes: [V; 8], scales: [V; 2]) -> Run<V> {
    Run {
        codes,
        scales,
        offsets: [codes[0].like(0); 2],
    }
}

/// A run under the scale and the offset that are the `f16` halves of a word.
#[inline(always)]
fn shifted<V: Vector>(codes: [V; 8], halves: V) -> Run<V> {
    Run {
        codes,
        scales: [halves.half_to_float(); 2],
        offsets: [halves.shr(16).half_to_float(); 2],
    }
}

/// With a bias that makes them unsigned, and so cheaper to multiply without VNNI.
const RAISED_MXFP4_LEVELS: [i8; 16] = {
    let (mut levels, mut code) = (MXFP4_LEVELS, 0);
    while code < 16 {
        levels[code] += MXFP4::BIAS as i8;
        code += 1;
    }
    levels
};

/// Something that is compiled for each format.
pub(super) trait PerFormat {
    fn of<F: Format>() -> Self;
}

macro_rules! formats {
    ($($name:ident: $kind:ty, bias $bias:literal, |$block:ident, $each:ident| $runs:expr;)*) => {
        $(
            #[allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "it is the format's name")]
            struct $name;

            impl Format for $name {
                type Kind = $kind;
                const FORMAT: QuantFormat = QuantFormat::$name;
                const BIAS: u8 = $bias;

                #[inline(always)]
                #[allow(unused_mut, reason = "some formats only pass it on")]
                fn runs<V: Vector>($block: Block<'_, V, Self>, mut $each: impl FnMut(usize, Run<V>)) {
                    $runs
                }
            }
        )*

        /// The `T` of a format whose weights are integers.
        pub(super) fn for_format<T: PerFormat>(format: QuantFormat) -> Option<T> {
            match format {
                $(QuantFormat::$name => Some(T::of::<$name>()),)*
                _ => None,
            }
        }
    };
}

formats! {
    Q8_0: Runs<SIGNED, 1, false>, bias 0, |block, each| {
        each(0, scaled(block.eight_words(2), [block.words(0)[0].half_to_float(); 2]));
    };
    Q4_0: Runs<15, 1, false>, bias 8, |block, each| {
        each(0, scaled(block.nibbles(2), [block.words(0)[0].half_to_float(); 2]));
    };
    Q4_1: Runs<15, 1, true>, bias 0, |block, each| each(0, shifted(block.nibbles(4), block.words(0)[0]));
    Q5_0: Runs<31, 1, false>, bias 16, |block, each| {
        let [first, second, ..] = block.words(0);
        let codes = block.five_bits(6, first.shr(16).or(second.shl(16)));
        each(0, scaled(codes, [first.half_to_float(); 2]));
    };
    Q5_1: Runs<31, 1, true>, bias 0, |block, each| {
        let [halves, high, ..] = block.words(0);
        each(0, shifted(block.five_bits(8, high), halves));
    };
    Q2_K: Runs<15, 2, true>, bias 0, |block, each| {
        let (pairs, halves) = (block.words(0), block.words(68)[3]);
        let (scale, offset) = (halves.half_to_float(), negated_high_half(halves));
        unrolled!(for half in [0, 1] {
            let words = block.eight_words(16 + 32 * half);
            unrolled!(for field in [0, 1, 2, 3] {
                let (pairs, first) = (pairs[2 * half + field / 2], field % 2 * 16);
                let run = Run {
                    codes: fields(words, 2 * field, 2),
                    scales: array(#[inline(always)] |group| number(pairs, first + 8 * group, 4, 0).mul(scale)),
                    offsets: array(#[inline(always)] |group| number(pairs, first + 8 * group + 4, 4, 0).mul(offset)),
                };
                each(4 * half + field, run);
            });
        });
    };
    Q3_K: Runs<15, 2, false>, bias 4, |block, each| {
        let (high, [_, first, second, top]) = (block.eight_words(0), block.words(92));
        let scale = block.words(94)[3].shr(16).half_to_float();
        unrolled!(for half in [0, 1] {
            let words = block.eight_words(32 + 32 * half);
            let six_bits: [V; 2] = array(#[inline(always)] |word| {
                let top = top.shr(4 * half + 2 * word).and(low(2));
                [first, second][word].shr(4 * half).and(low(4)).or(top.shl(4))
            });
            unrolled!(for field in [0, 1, 2, 3] {
                let codes = stacked(fields(words, 2 * field, 2), 2, fields(high, 4 * half + field, 1));
                let scales = array(#[inline(always)] |group| {
                    number(six_bits[field / 2], field % 2 * 16 + 8 * group, 8, 32).mul(scale)
                });
                each(4 * half + field, scaled(codes, scales));
            });
        });
    };
    Q4_K: Runs<15, 1, true>, bias 0, |block, each| block.six_bit_runs(16, None, each);
    Q5_K: Runs<31, 1, true>, bias 0, |block, each| block.six_bit_runs(48, Some(block.eight_words(16)), each);
    Q6_K: Runs<63, 2, false>, bias 32, |block, each| {
        let (bytes, scale) = (block.words(192), block.words(194)[3].shr(16).half_to_float());
        unrolled!(for half in [0, 1] {
            let high = block.eight_words(128 + 32 * half);
            unrolled!(for side in [0, 1] {
                let words = block.eight_words(64 * half + 32 * side);
                unrolled!(for nibble in [0, 1] {
                    let (field, bytes) = (2 * nibble + side, bytes[2 * half + nibble].xor(0x8080_8080));
                    let codes = stacked(fields(words, 4 * nibble, 4), 4, fields(high, 2 * field, 2));
                    let scales = array(#[inline(always)] |group| number(bytes, 16 * side + 8 * group, 8, 128).mul(scale));
                    each(4 * half + field, scaled(codes, scales));
                });
            });
        });
    };
    IQ4_NL: Runs<SIGNED, 1, false>, bias 0, |block, each| {
        each(0, scaled(block.levels(2, IQ4_LEVELS), [block.words(0)[0].half_to_float(); 2]));
    };
    IQ4_XS: Runs<SIGNED, 1, false>, bias 0, |block, each| {
        let [first, nibbles, ..] = block.words(0);
        let scale = first.half_to_float();
        unrolled!(for run in [0, 1, 2, 3, 4, 5, 6, 7] {
            let six_bits = nibbles.shr(4 * run).and(15).or(first.shr(12 + 2 * run).and(3 << 4));
            let scale = number(six_bits, 0, 6, 32).mul(scale);
            each(run, scaled(block.levels(8 + 16 * run, IQ4_LEVELS), [scale; 2]));
        });
    };
    MXFP4: Runs<31, 1, false>, bias 12, |block, each| {
        // The scale may be subnormal, so it is the product of two powers that are not.
        let exponent = block.words(0)[0].and(0xff);
        let [down, up] = array(#[inline(always)] |up| exponent.plus(exponent.like(126 + up as u32)).shr(1).shl(23));
        each(0, scaled(block.levels(1, RAISED_MXFP4_LEVELS), [down.mul(up); 2]));
    };
}
