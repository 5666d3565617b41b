//! `linear` of two `bf16` matrices with AVX-512 BF16, which takes two steps of depth at once.
//!
//! Each pair of neighbours is packed and moved as if it were one `f32`.

use bytemuck::try_cast_slice;
use tensorjack::backend::Operand;
use tensorjack::{DType, Result};

use super::blocked::{self, FEW_ROWS, Right, Sizes};
use super::tile::{self, Panels, Region, Rows};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::simd::x86::Avx512Bf16;
use crate::simd::{Level, Path};

struct Weight<'a> {
    isa: Avx512Bf16,
    rows: Rows<'a>,
}

impl Right for Weight<'_> {
    fn along_depth(&self) -> bool {
        true
    }

    fn line<'s>(
        &'s self,
        _: usize,
        line: usize,
        start: usize,
        len: usize,
        _: &'s mut Scratch,
    ) -> &'s [f32] {
        self.rows.from(line, start).row(0, len)
    }

    fn tiles(&self, _: Level, left: Rows<'_>, panels: Panels<'_>, out: &mut Region<'_>, add: bool) {
        let isa = self.isa;
        isa.run(
            #[inline(always)]
            || {
                tile::bands(
                    isa.vnni(),
                    left,
                    panels,
                    out,
                    add,
                    #[inline(always)]
                    |a, b, sum| isa.add_pair_products(a, b, sum),
                );
            },
        );
    }
}

/// The rows of an operand as pairs, if it is contiguous and they are aligned.
fn pairs<'a>(input: &'a Input<'_>, stride: usize) -> Option<Rows<'a>> {
    let layout = Some(input.layout).filter(|layout| layout.is_contiguous())?;
    let values = try_cast_slice(&input.all::<u16>()[layout.offset()..][..layout.numel()]).ok()?;
    Some(Rows { values, stride })
}

/// Writes the product and gives `true`, if the processor and the operands suit this kernel.
pub(super) fn linear(cpu: &Cpu, x: &Operand, weight: &Operand, out: &mut [f32]) -> Result<bool> {
    let (Path::Avx512Bf16(isa), DType::BF16, DType::BF16, &[columns, depth]) =
        (cpu.level.path(), x.dtype(), weight.dtype(), weight.shape())
    else {
        return Ok(false);
    };
    let sizes = Sizes {
        batch: 1,
        rows: out.len() / columns,
        depth: depth / 2,
        columns,
    };
    let (x, weight) = (Input::new(x)?, Input::new(weight)?);
    match (pairs(&x, sizes.depth), pairs(&weight, sizes.depth)) {
        (Some(x), Some(rows)) if depth % 2 == 0 && sizes.rows > FEW_ROWS => {
            blocked::multiply(cpu.level, sizes, |_| x, &Weight { isa, rows }, out).map(|()| true)
        }
        _ => Ok(false),
    }
}
