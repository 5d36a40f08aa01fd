//! The input of a case. It comes in phases whose data differ in character, because the operator
//! chooses its fast paths from the rows that it has seen.

use memctx::aggregate::columns::Type;

use super::{
    Choices, Scale,
    choices::mix,
    query::Schema,
    value::{Value, integer_kind},
};

pub struct Table {
    pub columns: Vec<Vec<Value>>,
    pub rows: usize,
}

impl Table {
    pub fn draw(choices: &mut Choices<'_>, schema: &Schema, scale: Scale) -> Self {
        let mut table = Self { columns: vec![Vec::new(); schema.types.len()], rows: 0 };
        let mut characters: Vec<_> =
            schema.types.iter().map(|found| Character::draw(choices, found)).collect();
        let phases = if choices.one_in(32) { 0 } else { 1 + choices.below(5) };
        let mut bytes = 0;
        for phase in 1..=phases {
            let mut rows = scale.most_rows / phases / choices.pick(&[1, 1, 1, 2, 20]);
            let mut groups = choices.pick(&[1, 5, 100, 1500, rows / 3 + 1, usize::MAX, usize::MAX]);
            let (mut order, run) = (choices.below(4), choices.pick(&[1, 1, 3, 40]));
            if scale.has_many_groups && phase == phases {
                (rows, groups) = (scale.most_rows - table.rows, usize::MAX);
                order = if run == 1 { 0 } else { 2 };
                let key = &mut characters[schema.keys[0]];
                (key.variety, key.null_interval) = (usize::MAX, choices.pick(&[0, 100]));
                key.padding = 140;
            }
            let (mut random, end) = (choices.fork(), table.rows + rows);
            while table.rows < end && bytes < scale.most_bytes / phases * phase {
                let group = match order {
                    // Sorted runs, which come round again if there are few groups.
                    0 => table.rows / run % groups,
                    // Mostly a few groups, with others now and then.
                    1 if !random.one_in(8) => random.below(groups.min(8)),
                    _ => random.below(groups.min(4 * scale.most_rows)),
                };
                for (at, character) in characters.iter().enumerate() {
                    let number =
                        if schema.keys.contains(&at) { group } else { random.below(1 << 30) };
                    let value = character.value(&schema.types[at], number, &mut random);
                    bytes += value.size();
                    table.columns[at].push(value);
                }
                table.rows += 1;
            }
            for (character, data_type) in characters.iter_mut().zip(&schema.types) {
                character.change(choices, data_type);
            }
        }
        table
    }
}

/// What the values of a column are like during one phase.
#[derive(Clone, Copy)]
struct Character {
    /// How many different values there may be.
    variety: usize,
    /// One value in this many is NULL, or none if it is zero.
    null_interval: usize,
    /// The integers are `first`, `first + step` and so on.
    first: u128,
    step: u128,
    /// Strings are padded by up to this many bytes.
    padding: usize,
    /// Whether floats include NaNs and infinities, and strings include bytes that are not UTF-8.
    has_oddities: bool,
}

impl Character {
    fn draw(choices: &mut Choices<'_>, data_type: &Type) -> Self {
        let sign_bit = 1 << (integer_kind(data_type).map_or(32, |(width, _)| width) - 1);
        Self {
            variety: choices.pick(&[usize::MAX, usize::MAX, usize::MAX, 1000, 30, 2]),
            null_interval: choices.pick(&[0, 0, 0, 0, 500, 10, 2, 1]),
            first: choices.pick(&[0, 0, 0, 1000, -50i128 as u128, sign_bit - 50, sign_bit]),
            step: choices.pick(&[1, 1, 1, 1, 5, u128::MAX, 1 << 12, u128::MAX / 0x1_0001 * 0x9e37]),
            padding: choices.pick(&[0, 0, 3, 10, 14, 30, 140, 600, 5000]),
            has_oddities: choices.one_in(3),
        }
    }

    /// Changes one thing at most, so that keys of earlier phases often come back.
    fn change(&mut self, choices: &mut Choices<'_>, data_type: &Type) {
        let other = Self::draw(choices, data_type);
        match choices.below(6) {
            0 => self.variety = other.variety,
            1 => self.null_interval = other.null_interval,
            2 => (self.first, self.has_oddities) = (other.first, other.has_oddities),
            3 => (self.step, self.padding) = (other.step, other.padding),
            _ => {}
        }
    }

    /// The value that stands for `number`, or NULL.
    fn value(&self, data_type: &Type, number: usize, random: &mut Choices<'_>) -> Value {
        if self.null_interval > 0 && random.one_in(self.null_interval) {
            return Value::Null;
        }
        let number = number % self.variety;
        let integer = self.first.wrapping_add(self.step.wrapping_mul(number as u128));
        match data_type {
            Type::Bool => Value::Bool(number % 2 == 1),
            Type::F32 => Value::float((self.float(number, integer, random) as f32).into()),
            Type::F64 => Value::float(self.float(number, integer, random)),
            Type::Bytes => Value::Bytes(self.string(number).into()),
            Type::List(item_type) => {
                Value::List((0..number % 4).map(|at| self.value(item_type, at, random)).collect())
            }
            Type::Opaque => Value::UInt(integer),
            _ => Value::integer(data_type, integer),
        }
    }

    fn float(&self, number: usize, integer: u128, random: &mut Choices<'_>) -> f64 {
        let other_nan = f64::from_bits(f64::NAN.to_bits() | 1 << 40);
        match number % 1000 {
            0 if number == 0 => random.pick(&[0.0, -0.0]),
            1 if self.has_oddities => random.pick(&[f64::NAN, -f64::NAN, other_nan]),
            2 if self.has_oddities => f64::INFINITY,
            3 if self.has_oddities => f64::NEG_INFINITY,
            _ => integer as i64 as f64 / 3.0,
        }
    }

    /// Some strings differ only in their ends, and some only in how many zero bytes they have.
    fn string(&self, number: usize) -> Vec<u8> {
        let hash = mix(number as u64) as usize;
        let filler = if self.has_oddities { [0, 0xff][number % 2] } else { b'.' };
        // Most strings stay short where some are very long, to leave room for many rows.
        let padding = if self.padding > 200 && !hash.is_multiple_of(8) { 20 } else { self.padding };
        let mut string = vec![filler; (hash >> 8) % (padding + 1)];
        let mut rest = if self.has_oddities { number / 4 } else { number };
        while rest > 0 {
            string.push(b'0' + (rest % 64) as u8);
            rest /= 64;
        }
        if hash & 8 != 0 {
            string.reverse();
        }
        string
    }
}
