//! Stop strings, which may span tokens.

/// Holds back the text that could still turn out to begin a stop string.
#[derive(Default)]
pub(super) struct StopFilter {
    held: String,
}

impl StopFilter {
    /// The text that may now be shown, and whether a stop string follows it.
    pub(super) fn push(&mut self, text: &str, stops: &[String], is_last: bool) -> (String, bool) {
        self.held += text;
        let held = &self.held;
        let found = stops.iter().filter_map(|stop| held.find(stop)).min();
        let begins_stop =
            |&at: &usize| !is_last && stops.iter().any(|it| it.starts_with(&held[at..]));
        let doubtful = || held.char_indices().map(|(at, _)| at).find(begins_stop);
        let end = found.or_else(doubtful).unwrap_or(held.len());
        (self.held.drain(..end).collect(), found.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_waits_only_while_it_could_begin_a_stop() {
        let stops = ["ééb".into(), "bc".into()];
        let run = |pieces: &[&str]| {
            let (mut filter, mut shown) = (StopFilter::default(), Vec::new());
            for (number, piece) in (1..).zip(pieces) {
                let (text, is_stopped) = filter.push(piece, &stops, number == pieces.len());
                shown.push(text + if is_stopped { "!" } else { "" });
            }
            shown
        };
        assert_eq!(run(&["aé", "é", "é", "bcd"]), ["a", "", "é", "!"]);
        assert_eq!(run(&["b", "x", "é"]), ["", "bx", "é"]);
    }
}
