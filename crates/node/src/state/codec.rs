//! Format 2's encoding: CBOR, in which a struct is a map from tags to fields, and an enum is a tag and a value.
//!
//! A reader skips the fields that it does not know, and takes the default for a missing field or an unknown variant.

use std::collections::BTreeMap;
use std::time::Duration;

use minicbor::Decoder;
use minicbor::data::Type;
pub use minicbor::decode::Error;

/// Writing to a vector cannot fail, so the encoder's results are dropped.
pub type Writer = minicbor::Encoder<Vec<u8>>;

pub struct Reader<'a> {
    pub cbor: Decoder<'a>,
    /// Whether every field and variant so far was known.
    pub is_complete: bool,
}

pub trait Codec: Sized {
    fn write(&self, out: &mut Writer);
    fn read(input: &mut Reader<'_>) -> Result<Self, Error>;
}

impl Reader<'_> {
    pub fn skip_unknown(&mut self) -> Result<(), Error> {
        self.is_complete = false;
        self.cbor.skip()
    }

    pub fn map_length(&mut self) -> Result<u64, Error> {
        self.cbor.map()?.ok_or_else(|| Error::message("a map without a length"))
    }

    pub fn array_length(&mut self) -> Result<u64, Error> {
        self.cbor.array()?.ok_or_else(|| Error::message("an array without a length"))
    }

    pub fn begin_pair(&mut self) -> Result<(), Error> {
        (self.array_length()? == 2).then_some(()).ok_or_else(|| Error::message("not a pair"))
    }
}

/// Gives each listed field of each struct its tag. Fields after `..` are not stored. The tags under `retired` are
/// those of earlier releases: they are skipped when read, and written if a function gives their value.
macro_rules! structs {
    ($(
        $name:ident { $($tag:literal: $field:ident),* $(, ..$transient:ident)* $(,)? }
        $([retired $($old:literal $(=> $derive:path)?),*])?
    )*) => {$(
        impl Codec for $name {
            fn write(&self, out: &mut Writer) {
                // This fails to compile if the struct has a field that is not listed.
                let Self { $($field,)* $($transient: _,)* } = self;
                let _ = out.map([$(stringify!($tag),)* $($($(stringify!($derive),)?)*)?].len() as u64);
                $(u32::write(&$tag, out); $field.write(out);)*
                $($(let _tag: u32 = $old; $(_tag.write(out); $derive(self).write(out);)?)*)?
            }

            fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
                let mut value = Self::default();
                for _ in 0..input.map_length()? {
                    match input.cbor.u32()? {
                        $($tag => value.$field = Codec::read(input)?,)*
                        $($($old => input.cbor.skip()?,)*)?
                        _ => input.skip_unknown()?,
                    }
                }
                Ok(value)
            }
        }
    )*};
}

/// Gives each variant of each enum its tag. A variant has one value or none.
macro_rules! enums {
    ($($name:ident { $($tag:literal: $variant:ident $(($value:ident))?),* $(,)? })*) => {$(
        impl Codec for $name {
            fn write(&self, out: &mut Writer) {
                let _ = out.array(2);
                match self {
                    $(Self::$variant $(($value))? => {
                        u32::write(&$tag, out);
                        ($($value)?).write(out);
                    })*
                }
            }

            fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
                input.begin_pair()?;
                match input.cbor.u32()? {
                    $($tag => {
                        let ($($value)?) = Codec::read(input)?;
                        Ok(Self::$variant $(($value))?)
                    })*
                    _ => input.skip_unknown().map(|()| Self::default()),
                }
            }
        }
    )*};
}

/// Stores each of these as the one number that it holds.
macro_rules! numbers {
    ($($name:ident),*) => {$(
        impl Codec for $name {
            fn write(&self, out: &mut Writer) {
                self.0.write(out);
            }

            fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
                Codec::read(input).map(Self)
            }
        }
    )*};
}

pub(crate) use enums;
pub(crate) use numbers;
pub(crate) use structs;

macro_rules! primitives {
    ($($name:ident),*) => {$(
        impl Codec for $name {
            fn write(&self, out: &mut Writer) {
                let _ = out.$name(*self);
            }

            fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
                input.cbor.$name()
            }
        }
    )*};
}

primitives!(bool, u8, u32, u64, i64, f64);

/// A variant without a value, which a later release may give one.
impl Codec for () {
    fn write(&self, out: &mut Writer) {
        let _ = out.null();
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
        if input.cbor.datatype()? == Type::Null { input.cbor.null() } else { input.skip_unknown() }
    }
}

impl Codec for String {
    fn write(&self, out: &mut Writer) {
        let _ = out.str(self);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
        input.cbor.str().map(Self::from)
    }
}

/// In microseconds.
impl Codec for Duration {
    fn write(&self, out: &mut Writer) {
        u64::try_from(self.as_micros()).unwrap_or(u64::MAX).write(out);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
        u64::read(input).map(Self::from_micros)
    }
}

impl<T: Codec> Codec for Option<T> {
    fn write(&self, out: &mut Writer) {
        match self {
            Some(value) => value.write(out),
            None => ().write(out),
        }
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
        if input.cbor.datatype()? == Type::Null {
            input.cbor.null().map(|()| None)
        } else {
            T::read(input).map(Some)
        }
    }
}

impl<A: Codec, B: Codec> Codec for (A, B) {
    fn write(&self, out: &mut Writer) {
        let _ = out.array(2);
        self.0.write(out);
        self.1.write(out);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
        input.begin_pair()?;
        Ok((A::read(input)?, B::read(input)?))
    }
}

impl<T: Codec> Codec for Vec<T> {
    fn write(&self, out: &mut Writer) {
        let _ = out.array(self.len() as u64);
        self.iter().for_each(|item| item.write(out));
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
        (0..input.array_length()?).map(|_| T::read(input)).collect()
    }
}

/// A list of pairs, so that every map in the encoding is a struct.
impl<K: Codec + Ord, V: Codec> Codec for BTreeMap<K, V> {
    fn write(&self, out: &mut Writer) {
        let _ = out.array(self.len() as u64);
        for (key, value) in self {
            let _ = out.array(2);
            key.write(out);
            value.write(out);
        }
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
        (0..input.array_length()?).map(|_| Codec::read(input)).collect()
    }
}
