//go:build linux

package server

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/nsbox/nsbox/pkg/config"
)

// decode fills in, which points to the route's input.
func (c *call) decode(in any) error {
	if !c.route.jsonBody {
		return decodeQuery(c.request.URL.RawQuery, in)
	}
	if c.request.URL.RawQuery != "" {
		return invalid("this route takes no query; its fields go in the JSON body")
	}
	data, err := io.ReadAll(c.body)
	if err != nil {
		return err
	}
	return decodeJSON(data, in)
}

func decodeJSON(data []byte, in any) error {
	data = bytes.TrimSpace(bytes.TrimPrefix(data, []byte("\ufeff")))
	if len(data) == 0 {
		return nil
	}
	if !utf8.Valid(data) {
		return invalid(`the body is not UTF-8; send bytes as {"base64": "..."}`)
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(in)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		// The path also names embedded structs, which the caller does not see.
		name := wrong.Field[strings.LastIndexByte(wrong.Field, '.')+1:]
		return invalid("%.200s: expected %s, not %.40s", cmp.Or(name, "the body"), describeType(wrong.Type), wrong.Value)
	}
	switch {
	case err == nil && decoder.InputOffset() < int64(len(data)):
		return invalid("the body has more after its JSON value")
	case err == nil || has[*apiError](err):
		return err
	case strings.HasPrefix(err.Error(), "json: unknown field"):
		return invalid("%.200s; the fields are %s", strings.TrimPrefix(err.Error(), "json: "), fieldList(reflect.TypeOf(in).Elem()))
	}
	return invalid("the body is not JSON: %.200v", err)
}

func describeType(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "text"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice:
		return "a list"
	case reflect.Map, reflect.Struct:
		return "an object"
	}
	return "a whole number"
}

// A field is one of an input's, by its name in JSON.
type field struct {
	reflect.StructField
	name     string
	required bool
}

func fieldsOf(t reflect.Type) (fields []field) {
	for _, f := range reflect.VisibleFields(t) {
		if name, options, _ := strings.Cut(f.Tag.Get("json"), ","); name != "" {
			fields = append(fields, field{f, name, options == ""})
		}
	}
	return fields
}

func fieldList(t reflect.Type) string {
	var names []string
	for _, f := range fieldsOf(t) {
		names = append(names, f.name)
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}

func decodeQuery(raw string, in any) error {
	query, err := url.ParseQuery(raw)
	if err != nil {
		return invalid("the query is malformed: %.200v", err)
	}
	target := reflect.ValueOf(in).Elem()
	fields := fieldsOf(target.Type())
	for name, values := range query {
		i := slices.IndexFunc(fields, func(f field) bool { return f.name == name })
		if i < 0 {
			return invalid("unknown parameter %.80q; the parameters are %s", name, fieldList(target.Type()))
		}
		if len(values) > 1 {
			return invalid("%s: given twice", name)
		}
		if value := target.FieldByIndex(fields[i].Index); setParameter(value, values[0]) != nil {
			return invalid("%s: expected %s, not %.40q", name, describeType(value.Type()), values[0])
		}
	}
	for _, f := range fields {
		if f.required && query.Get(f.name) == "" {
			return invalid("the parameter %s is missing", f.name)
		}
	}
	return nil
}

func setParameter(value reflect.Value, text string) error {
	switch value.Kind() {
	case reflect.Bool:
		on, err := strconv.ParseBool(cmp.Or(text, "true"))
		value.SetBool(on)
		return err
	case reflect.Int:
		number, err := strconv.ParseInt(text, 10, 32)
		value.SetInt(number)
		return err
	}
	value.SetString(text)
	return nil
}

// A timeout is a number of seconds, or text such as "500ms".
type timeout time.Duration

func (t *timeout) UnmarshalJSON(data []byte) error {
	if string(data) == "null" {
		return nil
	}
	parsed, err := config.ParseDuration(strings.Trim(string(data), `"`))
	if err != nil {
		return invalid("timeout: %v", err)
	}
	*t = timeout(parsed)
	return nil
}

// within returns the timeout that holds under a bound, of which zero is none.
func (t timeout) within(bound time.Duration) (time.Duration, error) {
	if bound > 0 && time.Duration(t) > bound {
		return 0, denied("timeout: at most %s is allowed here; the server's --timeout and the sandbox's limits.timeout bound it", bound)
	}
	return cmp.Or(time.Duration(t), bound), nil
}

// A content is text, or a binaryContent.
type content binaryContent

type binaryContent struct {
	Base64     []byte `json:"base64,omitempty"`
	Executable bool   `json:"executable,omitempty"`
}

func (c *content) UnmarshalJSON(data []byte) error {
	var text string
	if json.Unmarshal(data, &text) == nil {
		c.Base64 = []byte(text)
	} else if decodeJSON(data, (*binaryContent)(c)) != nil {
		return invalid(`a content is text, or {"base64": "...", "executable": false} with standard, padded base64`)
	}
	return nil
}

// A configText is left for package config to read.
type configText []byte

func (t *configText) UnmarshalJSON(data []byte) error {
	*t = bytes.Clone(data)
	return nil
}
