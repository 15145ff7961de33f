//! Bars and graphs made of block characters.

const EIGHTHS_WIDE: [char; 8] = ['▏', '▎', '▍', '▌', '▋', '▊', '▉', '█'];
const EIGHTHS_HIGH: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// A bar that fills `part` of `width` columns. Anything above zero shows.
pub fn bar(part: f64, width: usize) -> String {
    let eighths = eighths(part, width);
    let cells = (0..width).map(|cell| eighths.saturating_sub(8 * cell).min(8));
    cells.map(|filled| filled.checked_sub(1).map_or(' ', |index| EIGHTHS_WIDE[index])).collect()
}

fn eighths(part: f64, cells: usize) -> usize {
    ((part.min(1.0) * 8.0 * cells as f64).round() as usize).max(usize::from(part > 0.0))
}

/// The lines of a graph of `columns` from 0 to `top`, the highest first.
pub fn lines(columns: &[Option<f64>], top: f64, height: usize) -> Vec<String> {
    let cell = |watts: &Option<f64>, line: usize| {
        let filled = eighths(watts.unwrap_or(0.0) / top, height).saturating_sub(8 * line).min(8);
        filled.checked_sub(1).map_or(' ', |index| EIGHTHS_HIGH[index])
    };
    (0..height).rev().map(|line| columns.iter().map(|watts| cell(watts, line)).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_has_its_width_and_shows_the_smallest_part() {
        assert_eq!(
            [0.0, 1e-9, 0.625, 7.0, f64::NAN].map(|part| bar(part, 4))[..4],
            ["    ", "▏   ", "██▌ ", "████"]
        );
    }

    #[test]
    fn unknown_power_is_a_gap_in_the_graph() {
        assert_eq!(lines(&[Some(100.0), None, Some(25.0), Some(75.0)], 100.0, 2), ["█  ▄", "█ ▄█"]);
    }
}
