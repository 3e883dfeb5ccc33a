//! Splits shell text into simple commands. Control flow is not interpreted.

use std::mem::take;

const KEYWORDS: [&str; 10] = ["if", "then", "elif", "else", "while", "until", "do", "!", "{", "time"];

#[derive(Clone, Debug, PartialEq)]
pub enum WordPart {
    Literal(String),
    Variable(String),
    /// A command substitution, or a parameter expansion with an operator.
    Computed,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Word {
    pub line: usize,
    /// As it is written, with its quotes.
    pub source: String,
    pub parts: Vec<WordPart>,
}

impl Word {
    /// Splits `NAME=VALUE`.
    pub fn split_assignment(&self) -> Option<(&str, Vec<WordPart>)> {
        let WordPart::Literal(start) = self.parts.first()? else { return None };
        let (name, value) = start.split_once('=')?;
        if name.is_empty() || !name.chars().all(is_name_character) {
            return None;
        }
        let mut parts = match value.strip_prefix("~/") {
            Some(path) => vec![WordPart::Variable("HOME".into()), WordPart::Literal(format!("/{path}"))],
            None => vec![WordPart::Literal(value.into())],
        };
        parts.extend_from_slice(&self.parts[1..]);
        Some((name, parts))
    }

    fn push_character(&mut self, character: char) {
        match self.parts.last_mut() {
            Some(WordPart::Literal(text)) => text.push(character),
            _ => self.parts.push(WordPart::Literal(character.into())),
        }
    }
}

/// A redirection of output to a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Redirect {
    pub target: Word,
    pub has_stderr: bool,
    pub is_append: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShellCommand {
    pub first_line: usize,
    pub last_line: usize,
    /// It is in a conditional, a loop, a function or a subshell.
    pub is_nested: bool,
    /// Without leading keywords such as `then`.
    pub words: Vec<Word>,
    pub inputs: Vec<Word>,
    pub outputs: Vec<Redirect>,
}

impl ShellCommand {
    /// The program and its arguments, without the assignments before them.
    pub fn get_invocation(&self) -> &[Word] {
        &self.words[self.words.iter().take_while(|word| word.split_assignment().is_some()).count()..]
    }

    pub fn get_program(&self) -> Option<&str> {
        Some(&self.get_invocation().first()?.source)
    }

    /// Its words and the files of its redirections.
    pub fn iter_words(&self) -> impl Iterator<Item = &Word> {
        self.words.iter().chain(&self.inputs).chain(self.outputs.iter().map(|output| &output.target))
    }
}

#[derive(Default)]
pub struct ShellSyntax {
    pub commands: Vec<ShellCommand>,
    /// Ascending. A `#` in a string or a here-document starts no comment.
    pub comment_lines: Vec<usize>,
    pub broken_continuations: Vec<usize>,
}

pub fn parse_shell(text: &str) -> ShellSyntax {
    let mut lexer = Lexer { rest: text, line: 1, ..Lexer::default() };
    while let Some(character) = lexer.peek_character() {
        lexer.read_token(character);
    }
    lexer.finish_command();
    lexer.syntax
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

#[derive(Default)]
struct Lexer<'a> {
    rest: &'a str,
    line: usize,
    command: ShellCommand,
    block_depth: usize,
    subshell_depth: usize,
    /// The delimiters of the here-documents that start after this line.
    here_delimiters: Vec<String>,
    syntax: ShellSyntax,
}

impl<'a> Lexer<'a> {
    fn peek_character(&self) -> Option<char> {
        self.rest.chars().next()
    }

    fn read_character(&mut self) -> Option<char> {
        let character = self.peek_character()?;
        self.rest = &self.rest[character.len_utf8()..];
        self.line += usize::from(character == '\n');
        Some(character)
    }

    fn read_while(&mut self, predicate: impl Fn(char) -> bool) -> &'a str {
        let (text, rest) = self.rest.split_at(self.rest.find(|c| !predicate(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        self.line += text.matches('\n').count();
        text
    }

    fn skip_prefix(&mut self, prefix: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(prefix) else { return false };
        self.rest = rest;
        self.line += prefix.matches('\n').count();
        true
    }

    /// Consumes at least one character.
    fn read_token(&mut self, character: char) {
        if self.skip_prefix("\\\n") || self.skip_prefix(" ") || self.skip_prefix("\t") || self.read_redirect() {
            return;
        }
        match character {
            '#' => {
                self.syntax.comment_lines.push(self.line);
                self.read_while(|c| c != '\n');
            }
            '\n' | ';' | '&' | '|' | '(' | ')' => {
                self.finish_command();
                self.read_character();
                match character {
                    '\n' => self.skip_here_documents(),
                    '(' => self.subshell_depth += 1,
                    // A pattern of `case` has no opening parenthesis.
                    ')' => self.subshell_depth = self.subshell_depth.saturating_sub(1),
                    _ => {}
                }
            }
            _ => {
                let word = self.read_word();
                match (self.command.words.first().map(|first| first.source.as_str()), word.source.as_str()) {
                    (None, "if" | "for" | "while" | "until" | "case") | (None | Some("function"), "{") => {
                        self.block_depth += 1;
                    }
                    (None, "fi" | "done" | "esac" | "}") => self.block_depth = self.block_depth.saturating_sub(1),
                    _ => {}
                }
                if !(self.command.words.is_empty() && KEYWORDS.contains(&word.source.as_str())) {
                    self.command.words.push(word);
                }
            }
        }
    }

    fn finish_command(&mut self) {
        let command = take(&mut self.command);
        if command.iter_words().next().is_some() {
            let is_nested = self.block_depth + self.subshell_depth > 0;
            self.syntax.commands.push(ShellCommand { last_line: self.line, is_nested, ..command });
        }
    }

    fn skip_here_documents(&mut self) {
        for delimiter in take(&mut self.here_delimiters) {
            loop {
                let line = self.read_while(|c| c != '\n');
                if !self.skip_prefix("\n") || line.trim_start_matches('\t') == delimiter {
                    break;
                }
            }
        }
    }

    fn read_redirect(&mut self) -> bool {
        const OPERATORS: [&str; 15] =
            ["2>&1", "2>&", "1>&", "&>>", "&>", ">&", "2>>", "2>", "1>>", "1>", ">>", ">", "<<<", "<<", "<"];
        let Some(operator) = OPERATORS.into_iter().find(|operator| self.skip_prefix(operator)) else { return false };
        if operator == "2>&1" {
            if let Some(output) = self.command.outputs.last_mut() {
                output.has_stderr = true;
            }
            return true;
        }
        self.skip_prefix(if operator == "<<" { "-" } else { "|" });
        self.read_while(|c| c == ' ' || c == '\t');
        let target = self.read_word();
        let is_descriptor = operator.ends_with('&') && target.source.chars().all(|c| c.is_ascii_digit() || c == '-');
        match operator {
            "<<" => self.here_delimiters.push(target.source.replace(['\'', '"', '\\'], "")),
            "<" => self.command.inputs.push(target),
            _ if operator == "<<<" || is_descriptor || target.source.is_empty() => {}
            _ => self.command.outputs.push(Redirect {
                target,
                has_stderr: operator.contains(['2', '&']),
                is_append: operator.contains(">>"),
            }),
        }
        true
    }

    fn read_word(&mut self) -> Word {
        if self.command.first_line == 0 {
            self.command.first_line = self.line;
        }
        let start = self.rest;
        let mut word = Word { line: self.line, ..Word::default() };
        if self.rest.starts_with("~/") {
            self.read_character();
            word.parts.push(WordPart::Variable("HOME".into()));
        }
        let mut is_quoted = false;
        while let Some(character) = self.peek_character()
            && (is_quoted || !" \t\n;&|()<>".contains(character))
        {
            self.read_character();
            match character {
                '"' => is_quoted = !is_quoted,
                '\'' if !is_quoted => {
                    for character in self.read_while(|c| c != '\'').chars() {
                        word.push_character(character);
                    }
                    self.read_character();
                }
                '\\' => self.read_escape(&mut word, is_quoted),
                '`' => {
                    self.read_while(|c| c != '`');
                    self.read_character();
                    word.parts.push(WordPart::Computed);
                }
                '$' => self.read_expansion(&mut word),
                _ => word.push_character(character),
            }
        }
        word.source = start[..start.len() - self.rest.len()].into();
        word
    }

    fn read_escape(&mut self, word: &mut Word, is_quoted: bool) {
        let after_spaces = self.rest.trim_start_matches([' ', '\t']);
        if !is_quoted && after_spaces.len() < self.rest.len() && after_spaces.starts_with(['\n', '#']) {
            self.syntax.broken_continuations.push(self.line);
            self.read_while(|c| c != '\n');
        } else if let Some(character) = self.read_character()
            && character != '\n'
        {
            word.push_character(character);
        }
    }

    fn read_expansion(&mut self, word: &mut Word) {
        let part = match self.peek_character() {
            Some('(') => {
                self.read_bracketed('(', ')');
                WordPart::Computed
            }
            Some('{') => match self.read_bracketed('{', '}') {
                name if !name.is_empty() && name.chars().all(is_name_character) => WordPart::Variable(name.into()),
                _ => WordPart::Computed,
            },
            Some(digit @ '1'..='9') => {
                self.read_character();
                WordPart::Variable(digit.into())
            }
            Some('0' | '@' | '*' | '#' | '?' | '$' | '!') => {
                self.read_character();
                WordPart::Computed
            }
            Some(first) if is_name_character(first) => WordPart::Variable(self.read_while(is_name_character).into()),
            _ => return word.push_character('$'),
        };
        word.parts.push(part);
    }

    /// Returns the text between the next character, which is `open`, and its matching `close`.
    fn read_bracketed(&mut self, open: char, close: char) -> &'a str {
        self.read_character();
        let start = self.rest;
        let mut depth = 1;
        while let Some(character) = self.read_character() {
            depth += i32::from(character == open) - i32::from(character == close);
            if depth == 0 {
                return &start[..start.len() - self.rest.len() - close.len_utf8()];
            }
        }
        start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_programs(text: &str) -> Vec<(usize, String)> {
        let commands = parse_shell(text).commands;
        commands.iter().filter_map(|command| Some((command.first_line, command.get_program()?.into()))).collect()
    }

    #[test]
    fn strings_and_here_documents_hold_no_commands() {
        let text = "a 'x\ny' \"$(b; c)\" \\\n  -z\ncat <<-'END'\n#SBATCH\n\tEND\nif X=1 d; then e | f; fi # g\n";
        let expected = [(1, "a"), (4, "cat"), (7, "d"), (7, "e"), (7, "f"), (7, "fi")];
        assert_eq!(list_programs(text), expected.map(|(line, name)| (line, name.to_owned())));
        assert_eq!(parse_shell(text).comment_lines, [7]);
    }

    #[test]
    fn commands_in_blocks_and_subshells_are_nested() {
        let text = "a; if b; then c; fi; (d); f() { e; }\ncase x in y) g;; esac; h";
        let commands = parse_shell(text).commands;
        let nested = commands.iter().filter(|command| command.is_nested).filter_map(ShellCommand::get_program);
        assert_eq!(nested.collect::<Vec<_>>(), ["b", "c", "d", "e", "case", "g"]);
    }

    #[test]
    fn redirect_includes_stderr_only_in_the_right_order() {
        let syntax = parse_shell("a >x 2>&1\nb 2>&1 >y\nc &>>z\nd >&2\ne 2>w\n");
        let outputs = syntax.commands.iter().flat_map(|command| &command.outputs);
        let outputs: Vec<_> = outputs.map(|it| (it.target.source.as_str(), it.has_stderr, it.is_append)).collect();
        assert_eq!(outputs, [("x", true, false), ("y", false, false), ("z", true, true), ("w", true, false)]);
    }

    #[test]
    fn space_after_backslash_is_found_outside_strings_and_comments() {
        assert_eq!(parse_shell("a \\ \nb x\\ y\n# \\ \nc '\\ \n'\nd \\ # e\n").broken_continuations, [1, 6]);
    }

    proptest::proptest! {
        #[test]
        fn any_text_is_parsed_with_valid_line_numbers(text in "[a2$~/{}()<>&|;#'\"`\\\\ \n=é-]{0,60}") {
            for command in parse_shell(&text).commands {
                assert!(1 <= command.first_line && command.first_line <= command.last_line);
                assert!(command.last_line <= text.matches('\n').count() + 1);
            }
        }
    }
}
