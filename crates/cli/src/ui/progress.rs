//! A line on stderr that shows how far long work has come.
//!
//! It is drawn only on a terminal, and dropping it clears the line.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

pub use indicatif::ProgressBar as Progress;
use indicatif::ProgressStyle;

/// A bar for a known number of things. `noun` names them. Call `set_length`, and `set_position` or `inc`.
pub fn bar(noun: &'static str) -> Progress {
    Progress::no_length().with_style(style("[{bar:40}] {pos} of {len} {prefix}")).with_prefix(noun)
}

/// Moves `bar` to what is done, of all that there is.
pub fn mover(bar: &Progress) -> impl Fn(usize, usize) + Sync {
    |done, all| {
        bar.set_length(all as u64);
        bar.set_position(done as u64);
    }
}

/// A count of the things read so far, when their number is unknown. Call `inc` for each.
///
/// Its clock runs by itself, because sacct prints nothing for as long as its query takes.
pub fn counter(noun: &'static str) -> Progress {
    let counter =
        Progress::no_length().with_style(style("{pos} {prefix} read in {elapsed}")).with_prefix(noun);
    counter.enable_steady_tick(Duration::from_millis(500));
    counter
}

/// Reads `file`, and shows how much of it has been read. A pipe has no size, and shows nothing.
pub fn reader(file: File) -> impl Read {
    let bar = match file.metadata().map(|metadata| metadata.len()) {
        Ok(size @ 1..) => Progress::new(size),
        _ => Progress::hidden(),
    };
    bar.with_style(style("[{bar:40}] {decimal_bytes} of {decimal_total_bytes}")).wrap_read(file)
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are constants").progress_chars("█▉▊▋▌▍▎▏ ")
}
