//! Finds room for the names of phases along a timeline.

use std::collections::HashSet;

use unicode_width::UnicodeWidthStr;

use super::text::fitted;

const ROWS: usize = 3;
const LONGEST: usize = 24;

pub struct Label {
    pub row: usize,
    pub column: usize,
    pub text: String,
}

/// Puts each name at its column, in the first row that has room within `width`. A name that was shown before may take
/// only the first row, so that a loop does not crowd out the rest.
pub fn place<'a>(starts: impl Iterator<Item = (usize, &'a str)>, width: usize) -> Vec<Label> {
    let (mut free_from, mut shown) = ([0; ROWS], HashSet::new());
    let labels = starts.filter_map(|(column, name)| {
        let (text, rows) = (fitted(name, LONGEST), if shown.contains(name) { 1 } else { ROWS });
        let column = column.min(width.saturating_sub(text.width()));
        let row = free_from[..rows].iter().position(|&free| free <= column)?;
        free_from[row] = column + text.width() + 1;
        shown.insert(name);
        Some(Label { row, column, text })
    });
    labels.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_without_room_goes_to_the_next_row_unless_it_was_shown_before() {
        let starts = [(0, "load"), (2, "計算"), (5, "train"), (7, "load"), (12, "load"), (19, "save")];
        let labels =
            Vec::from_iter(place(starts.into_iter(), 20).iter().map(|label| (label.row, label.column)));
        assert_eq!(labels, [(0, 0), (1, 2), (0, 5), (0, 12), (1, 16)]);
    }
}
