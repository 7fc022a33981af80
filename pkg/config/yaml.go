package config

import (
	"errors"
	"fmt"
	"slices"

	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/lexer"
	yamlparser "github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"
)

// maxYAMLTokens bounds the parser's time, which is quadratic in a mapping's
// size, and maxYAMLValues what aliases can multiply a file into.
const (
	maxYAMLTokens = 30_000
	maxYAMLValues = 100_000
)

func parseYAML(text []byte) (root *node, err error) {
	defer func() {
		if fault := recover(); fault != nil {
			root, err = nil, fmt.Errorf("invalid YAML: %v", fault)
		}
	}()
	tokens := lexer.Tokenize(string(text))
	if err := checkTokens(tokens); err != nil {
		return nil, err
	}
	file, err := yamlparser.Parse(tokens, 0)
	if err != nil {
		return nil, yamlError(err)
	}
	bodies := slices.DeleteFunc(file.Docs, func(doc *ast.DocumentNode) bool {
		return doc.Body == nil || doc.Body.Type() == ast.DirectiveType
	})
	switch len(bodies) {
	case 0:
		return &node{}, nil
	case 1:
		r := yamlReader{anchors: map[string]ast.Node{}}
		return r.value(bodies[0].Body, 0)
	}
	return nil, errors.New("more than one YAML document")
}

// checkTokens applies the limits before the parser can spend time or stack.
func checkTokens(tokens token.Tokens) error {
	if len(tokens) > maxYAMLTokens {
		return fmt.Errorf("more than %d YAML tokens; write it as JSON", maxYAMLTokens)
	}
	brackets, dashes := 0, 0
	for _, t := range tokens {
		switch t.Type {
		case token.SequenceStartType, token.MappingStartType:
			brackets++
		case token.SequenceEndType, token.MappingEndType:
			brackets--
		case token.SequenceEntryType:
			dashes++
		default:
			dashes = 0
		}
		if brackets+dashes > MaxDepth {
			return &Error{Line: t.Position.Line, Err: errTooDeep}
		}
	}
	return nil
}

// yamlError drops the excerpt that the parser adds, which could show a secret.
func yamlError(err error) error {
	var syntax interface {
		GetToken() *token.Token
		GetMessage() string
	}
	if errors.As(err, &syntax) && syntax.GetToken() != nil {
		return &Error{Line: syntax.GetToken().Position.Line, Err: errors.New("invalid YAML: " + syntax.GetMessage())}
	}
	return fmt.Errorf("invalid YAML: %w", err)
}

type yamlReader struct {
	anchors map[string]ast.Node
	values  int
}

func (r *yamlReader) value(from ast.Node, depth int) (*node, error) {
	n := &node{line: from.GetToken().Position.Line}
	if depth > MaxDepth {
		return nil, &Error{Line: n.line, Err: errTooDeep}
	}
	if r.values++; r.values > maxYAMLValues {
		return nil, fmt.Errorf("aliases expand to more than %d values", maxYAMLValues)
	}
	switch from := from.(type) {
	case *ast.NullNode:
	case *ast.StringNode:
		n.kind, n.text = kindText, from.Value
	case *ast.LiteralNode:
		n.kind, n.text = kindText, from.Value.Value
	case *ast.IntegerNode, *ast.FloatNode, *ast.BoolNode, *ast.InfinityNode, *ast.NanNode:
		n.kind, n.text = kindText, from.GetToken().Value
	case *ast.AnchorNode:
		r.anchors[from.Name.GetToken().Value] = from.Value
		return r.value(from.Value, depth+1)
	case *ast.AliasNode:
		name := from.Value.GetToken().Value
		if target := r.anchors[name]; target != nil {
			return r.value(target, depth+1)
		}
		return nil, &Error{Line: n.line, Err: fmt.Errorf("invalid YAML: unknown alias; write %q in quotes if it is text", "*"+name)}
	case *ast.TagNode:
		if from.Start.Value != string(token.StringTag) {
			return nil, &Error{Line: n.line, Err: fmt.Errorf("the YAML tag %s is not supported; write it in quotes if it is text", from.Start.Value)}
		}
		return r.value(from.Value, depth+1)
	case *ast.SequenceNode:
		n.kind = kindList
		for _, entry := range from.Values {
			item, err := r.value(entry, depth+1)
			if err != nil {
				return nil, err
			}
			n.items = append(n.items, item)
		}
	case *ast.MappingNode:
		n.kind = kindMapping
		return n, r.mapping(n, from.Values, depth+1)
	default:
		return nil, &Error{Line: n.line, Err: fmt.Errorf("YAML's %v is not supported", from.Type())}
	}
	return n, nil
}

func (r *yamlReader) mapping(n *node, pairs []*ast.MappingValueNode, depth int) error {
	var merged []*node
	for _, pair := range pairs {
		item, err := r.value(pair.Value, depth)
		if err != nil {
			return err
		}
		if pair.Key.IsMergeKey() {
			if err := item.want(kindMapping); err != nil {
				return asError(err, "<<", item.line)
			}
			merged = append(merged, item.items...)
			continue
		}
		name, err := r.value(pair.Key, depth)
		if err != nil {
			return err
		}
		item.name, item.line = name.text, name.line
		n.items = append(n.items, item)
	}
	own := map[string]bool{}
	for _, item := range n.items {
		own[item.name] = true
	}
	n.items = append(slices.DeleteFunc(merged, func(item *node) bool { return own[item.name] }), n.items...)
	return nil
}
