package nsbox

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPortOf(t *testing.T) {
	for text, want := range map[string]string{
		"curl -s https://API.example.org/v1?a=b":                      "443",
		`urlopen("http://api.example.org")`:                           "80",
		"DB=postgres://me:secret@api.example.org:5432/db":             "5432",
		"nc api.example.org:6379; curl https://www.api.example.org":   "6379",
		"curl https://api.example.org/a https://api.example.org:443/": "443",
		"curl https://api.example.org http://api.example.org":         "",
		"curl https://api.example.org && psql -h api.example.org":     "",
		"git clone git@api.example.org:team/repo":                     "",
		"redis://api.example.org":                                     "",
		"api.example.org:70000":                                       "",
		"python3 job.py":                                              "",
	} {
		assert.Equal(t, want, portOf("api.example.org", []string{text}), text)
	}
}
