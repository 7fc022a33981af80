package config

import (
	"strings"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// Schema returns the JSON Schema of a config file. It describes each key's
// usual spelling; [Decode] takes any letter case.
func Schema() ([]byte, error) {
	newObject := func() object {
		return object{"type": "object", "additionalProperties": false, "properties": object{}}
	}
	root := newObject()
	root["$schema"] = "https://json-schema.org/draft/2020-12/schema"
	root["$id"] = "urn:nsbox:config:v1"
	root["title"] = "nsbox config"
	top := root["properties"].(object)
	top["$schema"] = object{"type": "string", "description": "where editors find this schema"}

	for _, k := range keys() {
		properties := top
		section, name := splitKey(k.path)
		if section != "" {
			if top[section] == nil {
				top[section] = newObject()
			}
			properties = top[section].(object)["properties"].(object)
		}
		schema := k.value(&nsbox.Config{}).schema()
		schema["description"] = strings.ReplaceAll(k.help, "`", "")
		properties[name] = schema
	}
	top["runtime"].(object)["type"] = []string{"object", "string"}
	return marshal(root)
}
