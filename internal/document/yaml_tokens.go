package document

import (
	"fmt"
	"strings"

	"github.com/goccy/go-yaml/token"
)

// The parser copies a block mapping for each of its keys, and a key for each
// value beneath it.
const (
	maxKeys      = 1000
	maxKeyLength = 256
)

// hiddenColon is a noncharacter, which Unicode sets aside for a program's own use.
const hiddenColon = "\uFDD0"

// hideColons hides each colon that YAML makes part of a word. Between braces the
// lexer would take the one in [example.org:443] for a key's.
func hideColons(text []byte) string {
	var out strings.Builder
	for i, c := range text {
		inWord := c == ':' && i+1 < len(text) && strings.IndexByte(" \t\n,[]{}", text[i+1]) < 0
		if inWord && (i == 0 || text[i-1] != '"' && text[i-1] != '\'') {
			out.WriteString(hiddenColon)
		} else {
			out.WriteByte(c)
		}
	}
	return out.String()
}

func showColons(text string) string { return strings.ReplaceAll(text, hiddenColon, ":") }

// A block is a mapping or a list that is laid out by indentation.
type block struct{ column, keys int }

// checkTokens applies the limits before the parser can spend time or stack.
func checkTokens(tokens token.Tokens, most int) error {
	if len(tokens) > most {
		return fmt.Errorf("more than %d YAML tokens; write it as JSON", most)
	}
	var blocks []block
	var brackets, dashes, line, keyColumn int
	for _, t := range tokens {
		if t.Position.Line > line || dashes > 0 {
			line, keyColumn = t.Position.Line, t.Position.Column
		}
		if dashes++; t.Type != token.SequenceEntryType {
			dashes = 0
		}
		var err error
		switch t.Type {
		case token.SequenceStartType, token.MappingStartType:
			brackets++
		case token.SequenceEndType, token.MappingEndType:
			brackets--
		case token.SequenceEntryType:
			blocks = enter(blocks, t.Position.Column)
		case token.MappingKeyType:
			err = fmt.Errorf("YAML's explicit key is not supported; write %q in quotes if it is text", t.Value)
		case token.MappingValueType:
			if t.Prev != nil && len(t.Prev.Value) > maxKeyLength {
				err = fmt.Errorf("a key is longer than %d bytes", maxKeyLength)
			} else if brackets == 0 {
				blocks = enter(blocks, keyColumn)
				if blocks[len(blocks)-1].keys++; blocks[len(blocks)-1].keys > maxKeys {
					err = fmt.Errorf("more than %d keys in a YAML mapping; write it as JSON", maxKeys)
				}
			}
		}
		if brackets+len(blocks) > maxDepth {
			err = errTooDeep
		}
		if err != nil {
			return &Error{Line: t.Position.Line, Err: err}
		}
	}
	return nil
}

// enter returns the open blocks, of which the last is the one at column.
func enter(blocks []block, column int) []block {
	for len(blocks) > 0 && blocks[len(blocks)-1].column > column {
		blocks = blocks[:len(blocks)-1]
	}
	if len(blocks) == 0 || blocks[len(blocks)-1].column < column {
		blocks = append(blocks, block{column: column})
	}
	return blocks
}
