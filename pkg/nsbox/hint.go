package nsbox

import (
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/nsbox/nsbox/pkg/netfilter"
)

// narrowHints adds a port to the hints for names that were not resolved. A query
// carries none, but the command or its variables often give it beside the name.
func (c *Cmd) narrowHints(denials []Denial) {
	for i, denial := range denials {
		if denial.Kind != netfilter.KindDNS {
			continue
		}
		rule := "--allow " + denial.Target
		if port := portOf(denial.Target, slices.Concat(c.Args, []string(c.environment()))); port != "" {
			denials[i].Hint = strings.Replace(denial.Hint, rule, rule+":"+port, 1)
		}
	}
}

// portOf returns the port that every mention of a host in texts gives it, if there is one.
func portOf(host string, texts []string) (port string) {
	defaults := map[string]string{"http": "80", "ws": "80", "https": "443", "wss": "443", "ssh": "22"}
	separates := func(r rune) bool { return r <= ' ' || strings.ContainsRune("\"'`\\=,;|&<>(){}", r) }
	for word := range strings.FieldsFuncSeq(strings.ToLower(strings.Join(texts, " ")), separates) {
		if !strings.Contains(word, host) {
			continue
		}
		if !strings.Contains(word, "://") {
			word = "//" + word
		}
		mention, err := url.Parse(word)
		if err != nil {
			return ""
		}
		if mention.Hostname() != host {
			continue
		}
		given := mention.Port()
		if given == "" {
			given = defaults[mention.Scheme]
		}
		if number, err := strconv.ParseUint(given, 10, 16); err != nil || number == 0 || port != "" && port != given {
			return ""
		}
		port = given
	}
	return port
}
