//! Why a line gave no request, and how to show a line without its secrets.

pub(super) enum Problem {
    /// The line is counted as unreadable, and reading goes on.
    Skip(String),
    /// Any result would mislead, so the replay ends with an error.
    Stop(String),
}

impl From<&str> for Problem {
    fn from(problem: &str) -> Self {
        Self::Skip(problem.to_owned())
    }
}

impl From<String> for Problem {
    fn from(problem: String) -> Self {
        Self::Skip(problem)
    }
}

const MAX_SHOWN: usize = 300;

const HARMLESS_WORDS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS HTTP http https UTC GMT AM PM \
                              Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec ms s true false null";

/// A log's first line. A row of column names is shown as it is, and anything else is [`masked`].
pub(super) fn shown(line: &[u8]) -> String {
    let text = start_of(line);
    let is_in_names = |c: char| c.is_alphabetic() || ",;\t\" _-.@()#".contains(c);
    let names = text.strip_prefix("#Fields:");
    if (names.is_some() || text.contains([',', ';', '\t']))
        && names.unwrap_or(&text).chars().all(is_in_names)
    {
        return text;
    }
    masked(line)
}

/// Masks `text` so that only its layout shows: `GET /a?key=s3cret` becomes `GET /x?xxx=x0xxxx`.
///
/// In a line that could not be read, any word may be a token. So only punctuation, JSON keys, dates,
/// short numbers and a few common words stay, and not even those in a query or after an `=`.
pub(super) fn masked(text: &[u8]) -> String {
    let text = start_of(text);
    let is_in_word = |c: char| c.is_alphanumeric() || c == '-' || c == '_';
    let (mut masked, mut rest, mut is_in_value) = (String::new(), text.as_str(), false);
    while let Some(first) = rest.chars().next() {
        let length = if is_in_word(first) {
            rest.find(|c| !is_in_word(c)).unwrap_or(rest.len())
        } else {
            first.len_utf8()
        };
        let (word, after) = rest.split_at(length);
        match first {
            '?' | '=' => is_in_value = true,
            ' ' | '\t' | '"' => is_in_value = false,
            _ => {}
        }
        if !is_in_value && (after.starts_with("\":") || is_harmless(word)) {
            masked.push_str(word);
        } else {
            masked.extend(word.chars().map(mask));
        }
        rest = after;
    }
    masked
}

fn mask(character: char) -> char {
    if character.is_numeric() {
        '0'
    } else if character.is_alphabetic() {
        'x'
    } else {
        character
    }
}

fn is_harmless(word: &str) -> bool {
    let is_short_number = |part: &str| part.len() <= 4 && part.bytes().all(|c| c.is_ascii_digit());
    // The longest is a date with its hour, such as 2025-03-04T10.
    let is_number_or_date = word.len() <= 13 && word.split(['-', 'T', 'Z']).all(is_short_number);
    is_number_or_date || HARMLESS_WORDS.split(' ').any(|harmless| harmless == word)
}

fn start_of(text: &[u8]) -> String {
    let start = String::from_utf8_lossy(&text[..text.len().min(MAX_SHOWN)]);
    if text.len() > MAX_SHOWN { format!("{start}...") } else { start.into_owned() }
}
