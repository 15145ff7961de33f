//! A line on stderr that is drawn over itself.

use std::io::{self, Write};

/// Dropping it clears the line.
#[derive(Default)]
pub struct StatusLine {
    /// The most characters that it has shown.
    width: usize,
}

impl StatusLine {
    pub fn show(&mut self, text: &str) {
        let _ = write!(io::stderr(), "{text}\r");
        self.width = self.width.max(text.chars().count());
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        if self.width > 0 {
            self.show(&" ".repeat(self.width));
        }
    }
}
