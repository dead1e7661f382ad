//! JSON as Python writes it, which may hold `Infinity` and `NaN`.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Number, Value};

/// As in serde_json. Deeper text would overflow the stack.
const DEPTH_MAX: usize = 128;

/// Parses JSON5. A number that is not finite becomes a string, so that a setting which needs it is refused: as a null
/// it would take its default.
pub(crate) fn parse(text: &str) -> Result<Value, json5::Error> {
    json5::from_str::<Document>(text).map(|document| document.0)
}

struct Document(Value);

impl<'de> de::Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Reader { depth: 0 }.deserialize(deserializer).map(Self)
    }
}

#[derive(Clone, Copy)]
struct Reader {
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for Reader {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.depth == DEPTH_MAX {
            return Err(de::Error::custom(format_args!("values are nested more than {DEPTH_MAX} deep")));
        }
        deserializer.deserialize_any(Self { depth: self.depth + 1 })
    }
}

macro_rules! visit {
    ($($name:ident($($value:ident: $type:ty)?) => $result:expr;)*) => {
        $(fn $name<E>(self $(, $value: $type)?) -> Result<Value, E> {
            Ok($result)
        })*
    };
}

impl<'de> Visitor<'de> for Reader {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    visit! {
        visit_unit() => Value::Null;
        visit_bool(value: bool) => value.into();
        visit_i64(value: i64) => value.into();
        visit_u64(value: u64) => value.into();
        visit_i128(value: i128) => (value as f64).into();
        visit_u128(value: u128) => (value as f64).into();
        visit_f64(value: f64) => Number::from_f64(value).map_or_else(|| value.to_string().into(), Value::Number);
        visit_str(value: &str) => value.into();
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element_seed(self)? {
            list.push(item);
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(key) = entries.next_key()? {
            object.insert(key, entries.next_value_seed(self)?);
        }
        Ok(object.into())
    }
}
