//! The result for people: a plot of energy against time, a table, and the line to add.

use clap::builder::styling::{AnsiColor, Style};

use super::choice::{Choice, Run};
use crate::ui::output::{self, cell};
use crate::ui::quantity::{self, percent};

/// With its axis and the last label, the plot fits a terminal of 80 columns.
const COLUMNS: usize = 58;
const LINES: usize = 9;
const LONGEST_LABEL: usize = 11;

pub fn render(choice: &Choice, warnings: &[String]) -> String {
    let warnings = warnings.iter().map(|warning| output::paragraph(&format!("Warning: {warning}"), 2));
    let parts = [plot(choice), table(choice), answer(choice), Vec::from_iter(warnings).join("\n")];
    format!("\n{}", output::sections(parts))
}

fn plot(choice: &Choice) -> String {
    let extent = |figure: fn(&Run) -> f64| {
        let figures = choice.runs.iter().map(|run| figure(run));
        (figures.clone().fold(f64::INFINITY, f64::min), figures.fold(0.0, f64::max))
    };
    let (seconds, joules) = (extent(|run| run.seconds), extent(|run| run.joules));
    let place = |value: f64, (least, most): (f64, f64), count: usize| {
        ((value - least) / (most - least) * (count - 1) as f64).round() as usize
    };
    let mut grid = [[' '; COLUMNS + LONGEST_LABEL]; LINES];
    let spot =
        |run: &Run| (LINES - 1 - place(run.joules, joules, LINES), place(run.seconds, seconds, COLUMNS));
    for (run, mark) in choice.runs.iter().map(|&run| (run, '○')).chain([(choice.best, '●')]) {
        grid[spot(run).0][spot(run).1] = mark;
    }
    // A label that has no room is left to the table.
    for run in [choice.best].into_iter().chain(choice.runs.iter().copied()) {
        let ((line, column), label) = (spot(run), format!(" {} W ", run.limit_watts));
        let room = &mut grid[line][column + 1..=column + label.len()];
        if room.iter().all(|&other| other == ' ') {
            room.iter_mut().zip(label.chars()).for_each(|(place, letter)| *place = letter);
        }
    }
    let (dim, best) = (Style::new().dimmed(), AnsiColor::Green.on_default());
    let lines = grid.iter().enumerate().map(|(index, line)| {
        let axis = match index {
            0 => format!("{:>9} ┤", quantity::joules(joules.1)),
            _ if index == LINES - 1 => format!("{:>9} ┤", quantity::joules(joules.0)),
            _ => format!("{:>9} │", ""),
        };
        format!(
            "{dim}{axis}{dim:#} {}",
            String::from_iter(line).trim_end().replace('●', &format!("{best}●{best:#}"))
        )
    });
    let [first, last] = [seconds.0, seconds.1].map(|seconds| format!("{seconds:.1} s"));
    let axis = format!(
        "{dim}{:10}└{}\n{:12}{first}{last:>3$}{dim:#}",
        "",
        "─".repeat(COLUMNS + 1),
        "",
        COLUMNS - first.len()
    );
    Vec::from_iter(lines.map(|line| line.trim_end().to_owned()).chain([axis])).join("\n")
}

fn table(choice: &Choice) -> String {
    let first = choice.runs[0];
    let change = |figure: f64, of_first: f64| format!("{:+.1}%", (figure / of_first - 1.0) * 100.0);
    let rows = choice.runs.iter().map(|run| {
        let change = |figure, of_first| {
            if run.limit_watts == first.limit_watts { String::new() } else { change(figure, of_first) }
        };
        let verdict = match run.limit_watts == choice.best.limit_watts {
            true => output::good("best"),
            false => cell(if choice.is_too_slow(run) { "too slow" } else { "" }),
        };
        [
            cell(format!("{} W", run.limit_watts)),
            cell(format!("{:.1} s", run.seconds)),
            cell(change(run.seconds, first.seconds)),
            cell(quantity::joules(run.joules)),
            cell(change(run.joules, first.joules)),
            verdict,
        ]
    });
    output::table(&[">LIMIT", ">TIME", ">", ">ENERGY", ">", ""], rows)
}

fn answer(Choice { runs, best, .. }: &Choice) -> String {
    let (first, watts) = (runs[0], best.limit_watts);
    let finding = if watts == first.limit_watts {
        format!("{watts} W, the highest limit that was tried, is the best.")
    } else {
        let (saved, longer) =
            (1.0 - best.joules / first.joules, (best.seconds / first.seconds - 1.0).max(0.0));
        let (saved, longer, first) = (percent(saved), percent(longer), first.limit_watts);
        format!(
            "{watts} W is the best: it uses {saved} less energy than {first} W, and takes {longer} longer."
        )
    };
    format!(
        "{}\n\n  #SBATCH --gpu-power-limit={watts}",
        output::paragraph(&format!("{finding} Add this to the job's script:"), 0)
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::tune::choice::tests::runs;

    #[test]
    fn the_result_has_a_plot_a_table_and_the_line_to_add() {
        let runs =
            runs(&[(700, 60.0, 1310.0), (550, 63.0, 1160.0), (400, 71.0, 1010.0), (250, 120.0, 860.0)]);
        let text = render(&Choice::of(&runs, Some(0.1)).unwrap(), &["A doubt.".into()]);
        insta::assert_snapshot!("result", anstream::adapter::strip_str(&text).to_string());
    }

    #[test]
    fn runs_that_are_all_alike_are_still_plotted() {
        let runs = runs(&[(100_000, 1.0, 500.0), (99_999, 1.0, 500.0)]);
        assert!(plot(&Choice::of(&runs, None).unwrap()).contains(" 100000 W"));
    }
}
