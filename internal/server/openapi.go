//go:build linux

package server

import (
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"strconv"
	"strings"
	"sync"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nsbox/nsbox/internal/version"
	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

type object = map[string]any

func (s *Server) openAPI() func(*call, none) (written, error) {
	document := sync.OnceValues(func() (object, error) { return describe(s.routes()) })
	return func(c *call, _ none) (written, error) {
		described, err := document()
		if err == nil {
			c.writeJSON(http.StatusOK, described)
		}
		return written{}, err
	}
}

// A describer derives schemas from the handlers' types, and keeps its first error.
type describer struct {
	// custom holds the types whose JSON is not what their Go type suggests.
	custom  map[reflect.Type]*jsonschema.Schema
	schemas object
	err     error
}

func describe(routes []*route) (object, error) {
	var configSchema object
	data, err := config.Schema()
	if err == nil {
		err = json.Unmarshal(data, &configSchema)
	}
	delete(configSchema, "$id")
	delete(configSchema, "$schema")
	d := &describer{err: err, schemas: object{"ConfigText": configSchema}, custom: map[reflect.Type]*jsonschema.Schema{
		reflect.TypeFor[[]byte]():         {Type: "string", ContentEncoding: "base64"},
		reflect.TypeFor[nsbox.Duration](): {Type: "number", Description: "milliseconds"},
		reflect.TypeFor[timeout]():        {Types: []string{"number", "string"}, Description: `seconds, or text such as "500ms"`},
		reflect.TypeFor[configText]():     {Ref: "#/components/schemas/ConfigText"},
	}}
	d.custom[reflect.TypeFor[content]()] = &jsonschema.Schema{OneOf: []*jsonschema.Schema{{Type: "string"}, d.schema(reflect.TypeFor[binaryContent]())}}

	paths := map[string]object{}
	for _, r := range routes {
		if paths[r.path] == nil {
			paths[r.path] = object{}
		}
		paths[r.path][strings.ToLower(r.method)] = d.operation(r)
	}
	return object{
		"openapi":    "3.1.0",
		"info":       object{"title": "nsbox", "version": version.String()},
		"paths":      paths,
		"security":   []object{{"token": []string{}}},
		"components": object{"schemas": d.schemas, "securitySchemes": object{"token": object{"type": "http", "scheme": "bearer"}}},
	}, d.err
}

func (d *describer) schema(t reflect.Type) *jsonschema.Schema {
	schema, err := jsonschema.ForType(t, &jsonschema.ForOptions{TypeSchemas: d.custom})
	if err != nil && d.err == nil {
		d.err = fmt.Errorf("describe %s: %w", t, err)
	}
	return schema
}

// media names the type among the components, so that generated clients can too.
func (d *describer) media(t reflect.Type) object {
	if t == nil {
		return object{}
	}
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	name := strings.ToUpper(t.Name()[:1]) + t.Name()[1:]
	if t.PkgPath() != reflect.TypeFor[route]().PkgPath() {
		pkg := t.PkgPath()[strings.LastIndex(t.PkgPath(), "/")+1:]
		name = strings.ToUpper(pkg[:1]) + pkg[1:] + name
	}
	if d.schemas[name] == nil {
		d.schemas[name] = d.schema(t)
	}
	return object{"schema": object{"$ref": "#/components/schemas/" + name}}
}

func (d *describer) operation(r *route) object {
	operation := object{"operationId": r.name, "summary": r.summary, "responses": d.responses(r)}
	switch r.scope {
	case anyone:
		operation["security"] = []object{}
	case holder:
		operation["description"] = "The sandbox's own token works too."
	}
	parameters := []object{}
	for segment := range strings.SplitSeq(r.path, "/") {
		if name := strings.Trim(segment, "{}"); name != segment {
			parameters = append(parameters, object{"name": name, "in": "path", "required": true, "schema": object{"type": "string"}})
		}
	}
	if r.jsonBody {
		operation["requestBody"] = object{"content": object{mediaJSON: d.media(r.input)}}
	} else {
		for _, f := range fieldsOf(r.input) {
			parameters = append(parameters, object{
				"name": f.name, "in": "query", "required": f.required, "description": f.Tag.Get("jsonschema"), "schema": d.schema(f.Type),
			})
		}
	}
	if r.rawBody != "" {
		operation["requestBody"] = object{"required": true, "content": object{r.rawBody: object{}}}
	}
	operation["parameters"] = parameters
	return operation
}

func (d *describer) responses(r *route) map[string]object {
	responses := map[string]object{
		"default": {"description": "An error", "content": object{mediaJSON: d.media(reflect.TypeFor[errorReply]())}},
	}
	for _, reply := range r.replies {
		status := strconv.Itoa(reply.status)
		if responses[status] == nil {
			responses[status] = object{"description": http.StatusText(reply.status), "content": object{}}
		}
		if reply.mediaType != "" {
			responses[status]["content"].(object)[reply.mediaType] = d.media(reply.body)
		}
	}
	return responses
}
