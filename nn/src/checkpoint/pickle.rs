//! Python's pickle format, read as data. A call is recorded, never made.

use std::collections::HashMap;

/// A model of a thousand tensors takes some 40,000.
const MAX_OPCODES: usize = 1 << 23;

/// An object's place in its [`Pickle`]. Objects refer to each other so, and a cycle does no harm.
pub(super) type Id = usize;

#[derive(Debug)]
pub(super) enum Object<'a> {
    /// None, a float, bytes or a huge integer.
    Other,
    Int(i64),
    Text(&'a str),
    /// A tuple, a list, or a dict's keys and values by turns.
    Items(Vec<Id>),
    /// A module, and a name in it.
    Global(&'a str, &'a str),
    /// What is called, its arguments, and the items that are then put into the result.
    Call(Id, Id, Vec<Id>),
    /// Something that the file keeps outside the pickle.
    Persistent(Id),
}

#[derive(Debug)]
pub(super) struct Pickle<'a> {
    pub(super) objects: Vec<Object<'a>>,
    pub(super) root: Id,
}

impl<'a> Pickle<'a> {
    /// Reads one pickle, and leaves `bytes` after it.
    pub(super) fn read(bytes: &mut &'a [u8]) -> Result<Self, String> {
        let mut machine = Machine {
            bytes,
            ..Machine::default()
        };
        for _ in 0..MAX_OPCODES {
            let [opcode] = machine.array()?;
            if opcode == b'.' {
                *bytes = machine.bytes;
                return Ok(Self {
                    root: machine.pop()?,
                    objects: machine.objects,
                });
            }
            machine.step(opcode)?;
        }
        Err(format!(
            "its pickle is over the limit of {MAX_OPCODES} opcodes"
        ))
    }

    pub(super) fn items(&self, id: Id) -> Option<&[Id]> {
        match &self.objects[id] {
            Object::Items(items) | Object::Call(.., items) => Some(items),
            _ => None,
        }
    }

    pub(super) fn text(&self, id: Id) -> Option<&'a str> {
        match self.objects[id] {
            Object::Text(text) => Some(text),
            _ => None,
        }
    }

    pub(super) fn size(&self, id: Id) -> Option<usize> {
        match self.objects[id] {
            Object::Int(value) => value.try_into().ok(),
            _ => None,
        }
    }

    pub(super) fn global_name(&self, id: Id) -> Option<&'a str> {
        match self.objects[id] {
            Object::Global(_, name) => Some(name),
            _ => None,
        }
    }
}

#[derive(Default)]
struct Machine<'a> {
    bytes: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

fn damaged() -> String {
    "its pickle is damaged".into()
}

impl<'a> Machine<'a> {
    fn step(&mut self, opcode: u8) -> Result<(), String> {
        let object = match opcode {
            // PROTO, FRAME, MARK
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    b'q' => self.unsigned(1)?,
                    b'r' => self.unsigned(4)?,
                    _ => self.memo.len(),
                };
                self.memo.insert(key, self.top()?);
                return Ok(());
            }
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(damaged)?);
                return Ok(());
            }
            // BUILD, whose state holds no weights
            b'b' => return self.pop().map(drop),
            // APPEND, SETITEM, then APPENDS, SETITEMS, ADDITEMS
            b'a' => return self.last(1).and_then(|items| self.extend(items)),
            b's' => return self.last(2).and_then(|items| self.extend(items)),
            b'e' | b'u' | 0x90 => return self.marked().and_then(|items| self.extend(items)),
            // NONE, BINFLOAT, SHORT_BINBYTES, BINBYTES
            b'N' => Object::Other,
            b'G' => self.take(8).map(|_| Object::Other)?,
            b'C' => self.counted(1).map(|_| Object::Other)?,
            b'B' => self.counted(4).map(|_| Object::Other)?,
            // NEWTRUE, NEWFALSE, BININT1, BININT2, BININT, LONG1
            0x88 | 0x89 => Object::Int((opcode == 0x88).into()),
            b'K' => Object::Int(self.unsigned(1)? as i64),
            b'M' => Object::Int(self.unsigned(2)? as i64),
            b'J' => Object::Int(i32::from_le_bytes(self.array()?).into()),
            0x8a => match self.counted(1)? {
                digits if digits.len() > 8 => Object::Other,
                digits => {
                    let is_negative = digits.last().is_some_and(|&high| high >= 0x80);
                    let mut wide = [if is_negative { 0xff } else { 0 }; 8];
                    wide[..digits.len()].copy_from_slice(digits);
                    Object::Int(i64::from_le_bytes(wide))
                }
            },
            // SHORT_BINSTRING, SHORT_BINUNICODE, then BINSTRING, BINUNICODE
            b'U' | 0x8c => str::from_utf8(self.counted(1)?).map_or(Object::Other, Object::Text),
            b'T' | b'X' => str::from_utf8(self.counted(4)?).map_or(Object::Other, Object::Text),
            // EMPTY_TUPLE, EMPTY_LIST, EMPTY_DICT, EMPTY_SET, then TUPLE, TUPLE1 to TUPLE3
            b')' | b']' | b'}' | 0x8f => Object::Items(Vec::new()),
            b't' => Object::Items(self.marked()?),
            0x85..=0x87 => Object::Items(self.last(usize::from(opcode - 0x84))?),
            // GLOBAL, STACK_GLOBAL
            b'c' => Object::Global(self.line()?, self.line()?),
            0x93 => {
                let (name, module) = (self.pop()?, self.pop()?);
                match (&self.objects[module], &self.objects[name]) {
                    (Object::Text(module), Object::Text(name)) => Object::Global(module, name),
                    _ => return Err(damaged()),
                }
            }
            // REDUCE, NEWOBJ
            b'R' | 0x81 => {
                let (arguments, callee) = (self.pop()?, self.pop()?);
                Object::Call(callee, arguments, Vec::new())
            }
            // BINPERSID
            b'Q' => Object::Persistent(self.pop()?),
            _ => {
                return Err(format!(
                    "its pickle has the unsupported opcode {opcode:#04x}"
                ));
            }
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8], String> {
        let taken = self.bytes.split_off(..len);
        taken.ok_or_else(|| "the file is cut off: it ends within its pickle".into())
    }

    fn array<const LEN: usize>(&mut self) -> Result<[u8; LEN], String> {
        self.take(LEN)?.try_into().map_err(|_| damaged())
    }

    fn unsigned(&mut self, width: usize) -> Result<usize, String> {
        let digits = self.take(width)?.iter().rev();
        Ok(digits.fold(0, |value, &digit| value << 8 | usize::from(digit)))
    }

    /// Bytes that follow their count.
    fn counted(&mut self, width: usize) -> Result<&'a [u8], String> {
        let len = self.unsigned(width)?;
        self.take(len)
    }

    fn line(&mut self) -> Result<&'a str, String> {
        let len = self.bytes.iter().take_while(|&&it| it != b'\n').count();
        str::from_utf8(&self.take(len + 1)?[..len]).map_err(|_| damaged())
    }

    fn top(&self) -> Result<Id, String> {
        self.stack.last().copied().ok_or_else(damaged)
    }

    fn pop(&mut self) -> Result<Id, String> {
        self.stack.pop().ok_or_else(damaged)
    }

    fn last(&mut self, count: usize) -> Result<Vec<Id>, String> {
        let start = self.stack.len().checked_sub(count).ok_or_else(damaged)?;
        Ok(self.stack.split_off(start))
    }

    fn marked(&mut self) -> Result<Vec<Id>, String> {
        let height = self.marks.pop().ok_or_else(damaged)?;
        self.last(self.stack.len().checked_sub(height).ok_or_else(damaged)?)
    }

    fn extend(&mut self, new: Vec<Id>) -> Result<(), String> {
        let top = self.top()?;
        match &mut self.objects[top] {
            Object::Items(items) | Object::Call(.., items) => items.extend(new),
            _ => return Err(damaged()),
        }
        Ok(())
    }
}
