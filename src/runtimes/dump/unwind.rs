//! The unwind table of a function, from a JIT_CODE_UNWINDING_INFO record.
//!
//! The record has three sizes, and then an `.eh_frame` with one CIE and one FDE. Its addresses are right only in the
//! file that `perf inject --jit` makes, so only the instructions are taken from it.

use crate::base::limits;
use crate::perfdata::Fields;
use crate::symbols::Unwinding;
use gimli::{EndianSlice, LittleEndian, Reader};

const EH_FRAME_OFFSET: usize = 24;
/// The encoding of addresses that runtimes use: four bytes, relative to their own place.
const ADDRESS_ENCODING: u8 = gimli::DW_EH_PE_pcrel.0 | gimli::DW_EH_PE_sdata4.0;
/// With that encoding, an FDE starts with this many bytes: its CIE's offset, and its code's address and size.
const FDE_FIXED_SIZE: usize = 12;

/// `None` if there is no table, or it is not in the form that runtimes are known to write.
pub(crate) fn unwinding(record: &[u8]) -> Option<Unwinding> {
    let mut eh_frame = Fields(record).at(EH_FRAME_OFFSET);
    let cie = take_entry(&mut eh_frame)?;
    let fde = take_entry(&mut eh_frame)?;
    // The zero is the size of the FDE's augmentation data.
    let [0, instructions @ ..] = fde.at(FDE_FIXED_SIZE).0 else {
        return None;
    };
    Some(Unwinding {
        common: factors_and_instructions(cie)?,
        own: instructions.into(),
    })
}

fn take_entry<'a>(eh_frame: &mut Fields<'a>) -> Option<Fields<'a>> {
    let size = eh_frame.u32()?;
    if size as usize > limits::NAME {
        return None;
    }
    eh_frame.take(size.into()).map(Fields)
}

/// A CIE without its header and its augmentation data.
fn factors_and_instructions(mut cie: Fields<'_>) -> Option<Vec<u8>> {
    let id = cie.u32()?;
    let _version = cie.take(1)?;
    let augmentation = cie.c_string()?;
    let factors = take_factors(&mut cie)?;
    let [encodings_size] = cie.array()?;
    let encodings = cie.take(encodings_size.into())?;
    let is_known_form = id == 0
        && matches!(augmentation, b"zR" | b"zLR")
        && encodings.last() == Some(&ADDRESS_ENCODING);
    if !is_known_form {
        return None;
    }
    Some([factors, cie.0].concat())
}

/// Takes the bytes of three LEB128 numbers: the alignment factors of code and of data, and the return register.
fn take_factors<'a>(cie: &mut Fields<'a>) -> Option<&'a [u8]> {
    let mut rest = EndianSlice::new(cie.0, LittleEndian);
    for _ in 0..3 {
        rest.skip_leb128().ok()?;
    }
    cie.take((cie.0.len() - rest.len()) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(augmentation: &[u8], encoding: u8) -> Vec<u8> {
        let factors = [1, 0xf8, 0x7f, 16];
        let cie = [&[0, 0, 0, 0, 1], augmentation, &factors, &[1, encoding, 7]].concat();
        let fde = [&[0; FDE_FIXED_SIZE][..], &[0, 8, 9]].concat();
        let mut record = vec![0; EH_FRAME_OFFSET];
        for entry in [cie, fde] {
            record.extend((entry.len() as u32).to_le_bytes());
            record.extend(entry);
        }
        record
    }

    #[test]
    fn only_a_table_of_the_known_form_is_taken() {
        let table = unwinding(&record(b"zR\0", 0x1b)).unwrap();
        assert_eq!(table.common, [1, 0xf8, 0x7f, 16, 7]);
        assert_eq!(table.own, [8, 9]);
        assert!(unwinding(&record(b"zPR\0", 0x1b)).is_none());
        assert!(unwinding(&record(b"zR\0", 0x1c)).is_none());
        assert!(unwinding(&[]).is_none());
    }
}
