//! A JSON parser that builds its values in any allocator, and returns every refusal as an error.

use std::fmt;

use memctx::{
    OutOfMemory, VecExt,
    allocator_api2::alloc::Allocator,
    collections::{String, Vec},
};

#[derive(Debug)]
pub enum Value<A: Allocator> {
    Null,
    Bool(bool),
    /// As it was written, so that no digit is lost.
    Number(String<A>),
    Text(String<A>),
    Array(Vec<Value<A>, A>),
    /// The members are in the order of the input, and a name can repeat.
    Object(Vec<(String<A>, Value<A>), A>),
}

/// Why parsing stopped, and at which byte of the input.
#[derive(Debug)]
pub struct Error {
    pub offset: usize,
    pub problem: Problem,
}

#[derive(Debug)]
pub enum Problem {
    Expected(&'static str),
    TooDeep(usize),
    TooLarge(OutOfMemory),
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Expected(what) => write!(f, "expected {what}"),
            Self::TooDeep(limit) => write!(f, "too deep: more than {limit} levels of nesting"),
            Self::TooLarge(refusal) => write!(f, "too large: {refusal}"),
        }
    }
}

/// Parses one document. An arena's limit does not cover the stack, so `max_depth` bounds that.
pub fn parse<A: Allocator + Copy>(
    input: &str,
    max_depth: usize,
    allocator: A,
) -> Result<Value<A>, Error> {
    let mut parser = Parser { input, offset: 0, max_depth, allocator, problem: None };
    let document = parser.value(0).and_then(|value| match parser.skip_space() {
        None => Some(value),
        Some(_) => parser.expected("the end of the document"),
    });
    match (document, parser.problem) {
        (Some(value), _) => Ok(value),
        (None, problem) => {
            Err(Error { offset: parser.offset, problem: problem.expect("a failure is recorded") })
        }
    }
}

/// A method that fails records the problem and returns `None`, which keeps its result small.
struct Parser<'i, A> {
    input: &'i str,
    offset: usize,
    max_depth: usize,
    allocator: A,
    problem: Option<Problem>,
}

impl<'i, A: Allocator + Copy> Parser<'i, A> {
    fn value(&mut self, depth: usize) -> Option<Value<A>> {
        match self.skip_space() {
            Some(b'[' | b'{') if depth == self.max_depth => self.fail(Problem::TooDeep(depth)),
            Some(b'[') => self.list(b']', |parser| parser.value(depth + 1)).map(Value::Array),
            Some(b'{') => self.list(b'}', |parser| parser.member(depth + 1)).map(Value::Object),
            Some(b'"') => self.text().map(Value::Text),
            Some(b'-' | b'0'..=b'9') => self.number().map(Value::Number),
            _ if self.eat("true") => Some(Value::Bool(true)),
            _ if self.eat("false") => Some(Value::Bool(false)),
            _ if self.eat("null") => Some(Value::Null),
            _ => self.expected("a value"),
        }
    }

    /// Parses from an opening bracket to `close`, with commas between the items.
    fn list<T>(&mut self, close: u8, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T, A>> {
        let mut items = Vec::new_in(self.allocator);
        self.offset += 1;
        while self.skip_space() != Some(close) {
            if !items.is_empty() && !self.eat(",") {
                return self.expected(if close == b']' { "`,` or `]`" } else { "`,` or `}`" });
            }
            let item = item(self)?;
            self.granted(items.try_push(item))?;
        }
        self.offset += 1;
        Some(items)
    }

    fn member(&mut self, depth: usize) -> Option<(String<A>, Value<A>)> {
        if self.skip_space() != Some(b'"') {
            return self.expected("a name in double quotes");
        }
        let name = self.text()?;
        self.skip_space();
        if !self.eat(":") {
            return self.expected("`:`");
        }
        Some((name, self.value(depth)?))
    }

    #[inline(always)]
    fn text(&mut self) -> Option<String<A>> {
        self.offset += 1;
        let start = self.take_while(is_plain);
        let text = self.granted(String::try_from_str_in(start, self.allocator))?;
        if self.eat("\"") { Some(text) } else { self.rest_of_text(text) }
    }

    /// Goes on with a string from its first escape.
    fn rest_of_text(&mut self, mut text: String<A>) -> Option<String<A>> {
        while !self.eat("\"") {
            if !self.eat("\\") {
                return self.expected("a closing `\"`");
            }
            let (escaped, plain) = (self.escape()?, self.take_while(is_plain));
            self.granted(text.try_push(escaped).and_then(|()| text.try_push_str(plain)))?;
        }
        Some(text)
    }

    /// Parses what follows a backslash.
    fn escape(&mut self) -> Option<char> {
        let escaped = match self.peek() {
            Some(b'u') => return self.unicode_escape(),
            Some(byte @ (b'"' | b'\\' | b'/')) => byte.into(),
            Some(b'b') => '\x08',
            Some(b'f') => '\x0c',
            Some(b'n') => '\n',
            Some(b'r') => '\r',
            Some(b't') => '\t',
            _ => return self.expected("one of `\"\\/bfnrtu` after a backslash"),
        };
        self.offset += 1;
        Some(escaped)
    }

    /// A character beyond U+FFFF is written as two escapes, as in UTF-16.
    fn unicode_escape(&mut self) -> Option<char> {
        self.offset += 1;
        let first = self.code_unit()?;
        let is_pair = (0xD800..0xDC00).contains(&first) && self.eat("\\u");
        let second = if is_pair { Some(self.code_unit()?) } else { None };
        let decoded = char::decode_utf16([first].into_iter().chain(second)).next();
        decoded.and_then(Result::ok).or_else(|| self.expected("both halves of a surrogate pair"))
    }

    fn code_unit(&mut self) -> Option<u16> {
        let digits = self.input[self.offset..].get(..4).unwrap_or_default();
        match u16::from_str_radix(digits, 16) {
            Ok(unit) if !digits.starts_with('+') => {
                self.offset += 4;
                Some(unit)
            }
            _ => self.expected("four hexadecimal digits"),
        }
    }

    fn number(&mut self) -> Option<String<A>> {
        let start = self.offset;
        self.eat("-");
        if !self.eat("0") {
            self.digits()?;
        }
        if self.eat(".") {
            self.digits()?;
        }
        if self.eat("e") || self.eat("E") {
            _ = self.eat("+") || self.eat("-");
            self.digits()?;
        }
        self.granted(String::try_from_str_in(&self.input[start..self.offset], self.allocator))
    }

    fn digits(&mut self) -> Option<()> {
        let digits = self.take_while(|byte| byte.is_ascii_digit());
        if digits.is_empty() { self.expected("a digit") } else { Some(()) }
    }

    fn peek(&self) -> Option<u8> {
        self.input.as_bytes().get(self.offset).copied()
    }

    /// Moves past white space, and returns the byte after it.
    fn skip_space(&mut self) -> Option<u8> {
        while matches!(self.peek(), Some(b' ' | b'\t' | b'\n' | b'\r')) {
            self.offset += 1;
        }
        self.peek()
    }

    /// Moves past `token`, if that comes next.
    fn eat(&mut self, token: &str) -> bool {
        let is_next = self.input.as_bytes()[self.offset..].starts_with(token.as_bytes());
        if is_next {
            self.offset += token.len();
        }
        is_next
    }

    /// `wanted` must give one answer for all bytes beyond ASCII, so that no character is split.
    #[inline]
    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &'i str {
        let start = self.offset;
        self.offset += self.input.as_bytes()[start..].iter().take_while(|&&b| wanted(b)).count();
        &self.input[start..self.offset]
    }

    #[inline(always)]
    fn granted<T>(&mut self, outcome: Result<T, OutOfMemory>) -> Option<T> {
        outcome.map_or_else(|refusal| self.fail(Problem::TooLarge(refusal)), Some)
    }

    fn expected<T>(&mut self, what: &'static str) -> Option<T> {
        self.fail(Problem::Expected(what))
    }

    #[cold]
    fn fail<T>(&mut self, problem: Problem) -> Option<T> {
        self.problem = Some(problem);
        None
    }
}

/// Whether a byte of a string stands for itself.
fn is_plain(byte: u8) -> bool {
    !matches!(byte, b'"' | b'\\' | ..b' ')
}
