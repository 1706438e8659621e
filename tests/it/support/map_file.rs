//! Reads a map file strictly, with no code of the product's.

/// A function's start, size and name.
pub type MapLine = (u64, u64, String);

#[track_caller]
pub fn parse_hex(digits: &str) -> u64 {
    u64::from_str_radix(digits, 16).unwrap()
}

fn parse_line(line: &str) -> MapLine {
    let [start, size, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
        panic!("bad line {line:?}")
    };
    let start = parse_hex(start);
    let size = parse_hex(size);
    assert_eq!(line, format!("{start:x} {size:x} {name}"));
    assert!(size > 0 && name.len() > 2, "perf would drop {line:?}");
    (start, size, name.trim_end().to_owned())
}

/// A map file's lines. They must be sorted, must not overlap, and must be in lower-case hex with no padding.
#[track_caller]
pub fn parse_map(text: &str) -> Vec<MapLine> {
    let lines: Vec<_> = text.lines().map(parse_line).collect();
    for pair in lines.windows(2) {
        let (start, size, _) = pair[0];
        let (next_start, ..) = pair[1];
        assert!(
            start + size <= next_start,
            "entries overlap or are out of order"
        );
    }
    assert!(text.is_empty() || text.ends_with('\n'));
    lines
}

/// The function that contains `addr`.
pub fn name_at(map: &[MapLine], addr: u64) -> Option<&str> {
    let index = map.partition_point(|(start, size, _)| start + size <= addr);
    let (start, _, name) = map.get(index)?;
    (*start <= addr).then_some(name)
}

/// Whether a function starts at exactly this address.
pub fn starts_at(map: &[MapLine], addr: u64) -> bool {
    map.binary_search_by_key(&addr, |(start, ..)| *start)
        .is_ok()
}

pub fn has_function(map: &[MapLine], function: &str) -> bool {
    map.iter().any(|(.., name)| name == function)
}
