//! Aligns text in columns.

/// A longer cell is not cut. It pushes the rest of its own line to the right.
const MAX_WIDTH: usize = 60;
const GAP: &str = "  ";

/// Lays out lines of cells in as many columns as the first line has. The first `numeric` are aligned to the right.
pub(crate) fn columns(lines: &[Vec<String>], numeric: usize) -> String {
    let widths = column_widths(lines);
    let mut text = String::new();
    for line in lines {
        let mut padded = Vec::new();
        for (column, (cell, &width)) in line.iter().zip(&widths).enumerate() {
            if column < numeric {
                padded.push(format!("{cell:>width$}"));
            } else {
                padded.push(format!("{cell:width$}"));
            }
        }
        text.push_str(padded.join(GAP).trim_end());
        text.push('\n');
    }
    text
}

fn column_widths(lines: &[Vec<String>]) -> Vec<usize> {
    let mut widths = vec![0; lines.first().map_or(0, Vec::len)];
    for line in lines {
        for (width, cell) in widths.iter_mut().zip(line) {
            *width = cell.chars().count().clamp(*width, MAX_WIDTH);
        }
    }
    widths
}
