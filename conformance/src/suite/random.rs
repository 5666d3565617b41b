//! Random cases: the catalog's calls at other sizes and attributes, and those of made-up models.

use std::sync::Arc;

use tensorjack::DType;

use super::Layout;
use super::catalog::models::{Calls, Sizes, Step};
use super::catalog::{self, Entry, Form, has};
use super::plan::{Kind, Plan};
use super::values::Rng;

/// The ops whose terms may be an operand's rows, which a broadcast layout makes equal.
const SUM_ROWS: &str = "sum mean var prod cumsum cumprod index_add scatter_add scatter_reduce group_norm \
    adaptive_avg_pool2d batch_norm_training batch_norm_training_backward conv2d_weight_backward";

/// The cases of `seed`, without end.
pub(super) fn plans(seed: u64) -> impl Iterator<Item = Plan> {
    let entries = catalog::all_families().flat_map(|(family, entries)| {
        entries
            .into_iter()
            .map(move |entry| (family == "elementwise", entry))
    });
    let entries: Arc<[_]> = entries.collect();
    (0_u64..).filter_map(move |index| {
        let detail = format!("{seed}-{index}");
        let (op, dtype, layout, _) = draw(&entries, &detail)?;
        // Drawn again when it runs, so that a long run keeps no forms.
        let (entries, again) = (entries.clone(), detail.clone());
        let build = move |name: &str, _: &_| {
            let (.., form) = draw(&entries, &again).expect("the same name draws the same form");
            form.case(name, op, dtype, layout)
        };
        Some(Plan::new(
            "random",
            op,
            dtype,
            layout,
            &detail,
            Kind::Case(Box::new(build)),
        ))
    })
}

type Drawn = (&'static str, DType, Layout, Form);

fn draw(entries: &[(bool, Entry)], detail: &str) -> Option<Drawn> {
    const ATTEMPTS: usize = 30;
    let rng = &mut Rng::from_name(detail);
    if rng.below(16) == 0 {
        return of_a_model(rng);
    }
    // Half the ops are elementwise, and they have the fewest ways to go wrong.
    let mut choices = std::iter::repeat_with(|| &entries[rng.below(entries.len())]).take(3);
    let first = choices.next()?;
    let (is_elementwise, Entry { op, dtypes, forms }) = [first]
        .into_iter()
        .chain(choices)
        .find(|it| !it.0)
        .unwrap_or(first);
    let dtype = if rng.below(2) == 0 {
        dtypes[0]
    } else {
        rng.pick(dtypes)
    };
    let suits = |form: &&Form| {
        form.can_vary(op, *is_elementwise) && !form.layouts(dtype, dtypes).is_empty()
    };
    let suitable: Vec<_> = forms.iter().filter(suits).collect();
    let base = *suitable.get(rng.below(suitable.len().max(1)))?;
    let mut varied = (0..ATTEMPTS).map(|_| base.varied(op, forms, rng));
    let form = varied
        .find(|form| !form.may_overflow(op) && form.with_largest_indices().is_valid(op, dtype))?;
    let layout = match form.has_operands() && rng.below(2) == 0 {
        true => rng.pick(&Layout::VIEWS),
        false => Layout::Contiguous,
    };
    // Equal terms round alike, and the bound of a sum is for terms that do not.
    let sums_copies = layout == Layout::Broadcast && dtype.is_float() && has(SUM_ROWS, op);
    Some((
        op,
        dtype,
        if sums_copies { Layout::Stepped } else { layout },
        form,
    ))
}

fn of_a_model(rng: &mut Rng) -> Option<Drawn> {
    let (key_heads, head_width) = (1 + rng.below(4), rng.pick(&[32, 64, 96, 128]));
    let heads = key_heads * (1 + rng.below(6));
    let sizes = Sizes {
        width: heads * head_width,
        inner: 32 * rng.size(400),
        heads,
        key_heads,
        vocabulary: rng.size(1 << 17),
    };
    let tokens = rng.size(100);
    let past = rng.size(4000 / tokens);
    let capacity = past + tokens + rng.below(300);
    let step = Step {
        tokens,
        past,
        capacity,
    };
    let calls = Calls::new(String::new(), false);
    let mut forms = match rng.below(4) {
        0 => calls.encoder(sizes, [rng.size(8), tokens]).forms,
        _ => calls.decoder(sizes, step).forms,
    };
    forms.retain(|(_, form)| !form.thorough);
    let (op, form) = forms.get(rng.below(forms.len().max(1)))?;
    let dtypes = catalog::ALL;
    let dtype = dtypes
        .iter()
        .find(|&&dtype| !form.layouts(dtype, dtypes).is_empty())?;
    // A made-up vocabulary may have fewer tokens than sampling takes.
    let is_accepted = form.is_accepted(op, *dtype);
    is_accepted.then(|| (*op, *dtype, form.plain_layout(), form.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `count` draws among `ops` give.
    fn drawn(ops: &str, count: usize) -> Vec<Drawn> {
        let entries = catalog::all_families().flat_map(|(_, all)| all);
        let entries = entries.filter(|it| has(ops, it.op)).map(|it| (false, it));
        let entries = Vec::from_iter(entries);
        Vec::from_iter((0..count).filter_map(|it| draw(&entries, &it.to_string())))
    }

    #[test]
    fn no_case_is_one_that_a_right_backend_may_fail() {
        let drawn = drawn("arange index_add cumprod", 900);
        assert!(drawn.len() > 300);
        for (op, dtype, layout, form) in drawn {
            match (op, dtype.is_float()) {
                ("arange", false) => assert!(!form.has_fraction()),
                ("index_add" | "cumprod", true) => assert!(layout != Layout::Broadcast),
                _ => {}
            }
        }
    }

    #[test]
    fn no_change_of_attribute_makes_a_product_that_may_overflow() {
        let drawn = drawn("scatter_reduce", 200);
        assert!(drawn.len() > 100);
        assert!(drawn.iter().all(|(op, .., form)| !form.may_overflow(op)));
    }

    #[test]
    fn no_nearest_pixel_hangs_on_rounding() {
        let mut nearest = 0;
        for (op, dtype, layout, form) in drawn("grid_sample", 100) {
            if op == "grid_sample" && form.is_set("mode", "nearest") {
                let case = form.case("", op, dtype, layout);
                let mut points = case.inputs["x1"].array.iter();
                assert!(points.all(|it| (16.0 * it.float()).fract() == 0.0));
                nearest += 1;
            }
        }
        assert!(nearest > 5, "{nearest}");
    }

    #[test]
    fn indices_stay_in_range_when_the_dim_changes() {
        let is_small = |it: &Drawn| it.0 == "index_select" && it.3.largest_operand() < 2000;
        for (op, dtype, layout, form) in drawn("index_select", 3000).into_iter().filter(is_small) {
            let case = form.case("other values", op, dtype, layout);
            assert_eq!(crate::oracle::evaluate(&case).err(), None);
        }
    }

    #[test]
    fn a_made_up_model_makes_only_valid_calls() {
        let drawn = (0..20_000).filter_map(|it| of_a_model(&mut Rng::from_name(&it.to_string())));
        let sampling: Vec<_> = drawn.filter(|it| it.0 == "topk").collect();
        assert!(sampling.len() > 5, "{}", sampling.len());
        for (op, dtype, _, form) in sampling {
            assert!(form.is_accepted(op, dtype));
        }
    }
}
