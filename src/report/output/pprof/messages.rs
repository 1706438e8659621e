//! The messages of pprof's `profile.proto`, with the fields that we write.
//!
//! A field that holds text is an index into [`PprofProfile::strings`]. IDs start at 1, and 0 means that there is none.

use prost::Message;

#[derive(Message)]
pub(super) struct PprofProfile {
    #[prost(message, repeated, tag = "1")]
    pub sample_types: Vec<PprofValueType>,
    #[prost(message, repeated, tag = "2")]
    pub samples: Vec<PprofSample>,
    #[prost(message, repeated, tag = "3")]
    pub mappings: Vec<PprofMapping>,
    #[prost(message, repeated, tag = "4")]
    pub locations: Vec<PprofLocation>,
    #[prost(message, repeated, tag = "5")]
    pub functions: Vec<PprofFunction>,
    #[prost(string, repeated, tag = "6")]
    pub strings: Vec<String>,
    #[prost(int64, tag = "9")]
    pub time_nanos: i64,
    #[prost(int64, tag = "10")]
    pub duration_nanos: i64,
    #[prost(message, optional, tag = "11")]
    pub period_type: Option<PprofValueType>,
    #[prost(int64, tag = "12")]
    pub period: i64,
}

#[derive(Clone, Message)]
pub(super) struct PprofValueType {
    #[prost(int64, tag = "1")]
    pub kind: i64,
    #[prost(int64, tag = "2")]
    pub unit: i64,
}

#[derive(Message)]
pub(super) struct PprofSample {
    #[prost(uint64, repeated, tag = "1")]
    pub locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    pub values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    pub labels: Vec<PprofLabel>,
}

#[derive(Message)]
pub(super) struct PprofLabel {
    #[prost(int64, tag = "1")]
    pub key: i64,
    #[prost(int64, tag = "2")]
    pub text: i64,
}

#[derive(Message)]
pub(super) struct PprofMapping {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(int64, tag = "5")]
    pub file: i64,
    /// This keeps readers from looking for the binary.
    #[prost(bool, tag = "7")]
    pub has_functions: bool,
    #[prost(bool, tag = "8")]
    pub has_files: bool,
    #[prost(bool, tag = "9")]
    pub has_lines: bool,
}

#[derive(Message)]
pub(super) struct PprofLocation {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub mapping: u64,
    #[prost(message, repeated, tag = "4")]
    pub lines: Vec<PprofLine>,
}

#[derive(Message)]
pub(super) struct PprofLine {
    #[prost(uint64, tag = "1")]
    pub function: u64,
    #[prost(int64, tag = "2")]
    pub line: i64,
}

/// The system name is left out, since pprof would "simplify" a name that equals it, and drop what is in `<>`.
#[derive(Message)]
pub(super) struct PprofFunction {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(int64, tag = "2")]
    pub name: i64,
    #[prost(int64, tag = "4")]
    pub file: i64,
}
