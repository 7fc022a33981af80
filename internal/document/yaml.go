package document

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/lexer"
	yamlparser "github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"
)

// The bounds on what aliases can multiply a file into.
const (
	maxYAMLValues = 100_000
	maxYAMLText   = 16 << 20
)

func parseYAML(text []byte, maxTokens int) (root *Node, err error) {
	defer func() {
		if fault := recover(); fault != nil {
			root, err = nil, fmt.Errorf("invalid YAML: %v", fault)
		}
	}()
	tokens := lexer.Tokenize(hideColons(text))
	if err := checkTokens(tokens, maxTokens); err != nil {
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
		return &Node{}, nil
	case 1:
		r := yamlReader{anchors: map[string]ast.Node{}}
		return r.value(bodies[0].Body, 0)
	}
	return nil, errors.New("more than one YAML document")
}

// yamlError drops the excerpt that the parser adds, which could show a secret.
func yamlError(err error) error {
	var syntax interface {
		GetToken() *token.Token
		GetMessage() string
	}
	if errors.As(err, &syntax) && syntax.GetToken() != nil {
		message := showColons(syntax.GetMessage())
		if strings.Contains(message, "\t") {
			message = "a tab cannot indent; use spaces"
		}
		return &Error{Line: syntax.GetToken().Position.Line, Err: errors.New("invalid YAML: " + message)}
	}
	return fmt.Errorf("invalid YAML: %w", err)
}

type yamlReader struct {
	anchors map[string]ast.Node
	values  int
	text    int
}

func (r *yamlReader) value(from ast.Node, depth int) (*Node, error) {
	n := &Node{Line: from.GetToken().Position.Line}
	if depth > maxDepth {
		return nil, &Error{Line: n.Line, Err: errTooDeep}
	}
	if r.values++; r.values > maxYAMLValues {
		return nil, fmt.Errorf("aliases expand to more than %d values", maxYAMLValues)
	}
	switch from := from.(type) {
	case *ast.NullNode:
	case *ast.StringNode:
		n.Kind, n.Text = Text, showColons(from.Value)
	case *ast.LiteralNode:
		n.Kind, n.Text = Text, showColons(from.Value.Value)
	case *ast.IntegerNode, *ast.FloatNode, *ast.BoolNode, *ast.InfinityNode, *ast.NanNode:
		n.Kind, n.Text = Text, from.GetToken().Value
	case *ast.AnchorNode:
		r.anchors[from.Name.GetToken().Value] = from.Value
		return r.value(from.Value, depth+1)
	case *ast.AliasNode:
		name := from.Value.GetToken().Value
		if target := r.anchors[name]; target != nil {
			return r.value(target, depth+1)
		}
		return nil, &Error{Line: n.Line, Err: fmt.Errorf("invalid YAML: unknown alias; write %q in quotes if it is text", "*"+showColons(name))}
	case *ast.TagNode:
		if from.Start.Value != string(token.StringTag) {
			return nil, &Error{Line: n.Line, Err: fmt.Errorf("the YAML tag %s is not supported; write it in quotes if it is text", showColons(from.Start.Value))}
		}
		return r.value(from.Value, depth+1)
	case *ast.SequenceNode:
		n.Kind = List
		for _, entry := range from.Values {
			item, err := r.value(entry, depth+1)
			if err != nil {
				return nil, err
			}
			n.Items = append(n.Items, item)
		}
	case *ast.MappingNode:
		n.Kind = Mapping
		return n, r.mapping(n, from.Values, depth+1)
	default:
		return nil, &Error{Line: n.Line, Err: fmt.Errorf("YAML's %v is not supported", from.Type())}
	}
	if r.text += len(n.Text); r.text > maxYAMLText {
		return nil, fmt.Errorf("aliases expand to more than %d MiB", maxYAMLText>>20)
	}
	return n, nil
}

func (r *yamlReader) mapping(n *Node, pairs []*ast.MappingValueNode, depth int) error {
	var merged []*Node
	for _, pair := range pairs {
		item, err := r.value(pair.Value, depth)
		if err != nil {
			return err
		}
		if pair.Key.IsMergeKey() {
			if err := item.Want(Mapping); err != nil {
				return &Error{Line: item.Line, Err: fmt.Errorf("<<: %w", err)}
			}
			merged = append(merged, item.Items...)
			continue
		}
		name, err := r.value(pair.Key, depth)
		if err != nil {
			return err
		}
		if item.Kind == Null && strings.Contains(name.Text, ":") {
			return &Error{Line: name.Line, Err: errors.New("invalid YAML: put a space after a key's colon")}
		}
		item.Name, item.Line = name.Text, name.Line
		n.Items = append(n.Items, item)
	}
	own := map[string]bool{}
	for _, item := range n.Items {
		own[item.Name] = true
	}
	n.Items = append(slices.DeleteFunc(merged, func(item *Node) bool { return own[item.Name] }), n.Items...)
	return nil
}
