package nsbox

import "strings"

// LiteralEnv returns an entry for [Config.Env] whose value is not expanded.
func LiteralEnv(key, value string) string {
	return key + "=" + strings.ReplaceAll(value, "$", "$$")
}
