package nsbox

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// The bounds of secrets. One with a host must fit in a header.
const (
	maxSecrets      = 200
	maxSecretsSize  = 4 << 20
	maxHeaderSecret = 16 << 10
)

// String returns NAME or NAME@HOST, so that printing a [Config] shows no value.
func (s Secret) String() string { return strings.TrimSuffix(s.Name+"@"+s.Host, "@") }

// GoString is like String.
func (s Secret) GoString() string {
	return fmt.Sprintf("nsbox.Secret{Name:%q, Host:%q}", s.Name, s.Host)
}

// resolveSecrets returns the secrets with their values and normal host names.
func (c Config) resolveSecrets() (resolved []Secret, err error) {
	if len(c.Secrets) > maxSecrets {
		return nil, invalid("secrets", fmt.Sprintf("%d are more than the limit of %d", len(c.Secrets), maxSecrets))
	}
	size := 0
	for i, secret := range c.Secrets {
		if secret, err = secret.resolve(i); err != nil {
			return nil, err
		}
		what := "secret " + secret.Name
		if size += len(secret.Value); size > maxSecretsSize {
			return nil, invalid("secrets", "together they are larger than the limit of 4 MiB")
		}
		if secret.Host != "" && environment(c.Env).index(secret.Name) >= 0 {
			return nil, invalid(what, "its placeholder goes in the variable of that name, which is also set; remove the variable")
		}
		for _, other := range resolved {
			switch {
			case other.Name != secret.Name:
			case (other.Host == "") != (secret.Host == ""):
				return nil, invalid(what, "as a file, it would show the workload the value that is meant for its host alone; give it one way")
			case other.Host == secret.Host && other.Value != secret.Value:
				return nil, invalid(what, "it is given twice, with different values")
			}
		}
		if !slices.Contains(resolved, secret) {
			resolved = append(resolved, secret)
		}
	}
	return resolved, nil
}

// resolve quotes a name only once that looks like one, for it may be the value
// in the wrong place.
func (s Secret) resolve(index int) (Secret, error) {
	if !isVariableName(s.Name) {
		return s, invalid(fmt.Sprintf("secret number %d", index+1),
			"its name must be a variable's: letters, digits and _; the value comes from that variable")
	}
	what := "secret " + s.Name
	s.Value = cmp.Or(s.Value, os.Getenv(s.Name))
	if s.Host != "" {
		s.Value = strings.TrimSpace(s.Value) // as read from a file, it ends in a line break
	}
	if s.Value == "" {
		if len(s.Name) >= 20 && s.Name != strings.ToUpper(s.Name) {
			what = fmt.Sprintf("secret number %d", index+1)
		}
		return s, invalid(what, "the variable of that name is empty or not set; export it, and give only its name")
	}
	if s.Host == "" {
		return s, nil
	}
	host, exact := policy.NormalName(s.Host)
	rule, err := policy.ParseRule(s.Host)
	switch {
	case !exact || err != nil || rule.Name != host || host == policy.HostName:
		return s, invalid(what, "its host must be one exact name, such as api.example.org: no scheme, port, wildcard or address")
	case len(s.Value) > maxHeaderSecret || strings.ContainsFunc(s.Value, func(r rune) bool { return r < ' ' || r == 0x7f }):
		return s, invalid(what, "its value must fit in a header: one line of at most 16 KiB")
	}
	s.Host = host
	return s, nil
}

func isVariableName(name string) bool {
	const maxLength = 128
	return name != "" && len(name) <= maxLength && (name[0] < '0' || name[0] > '9') && !strings.ContainsFunc(name, func(r rune) bool {
		return r != '_' && (r < '0' || r > '9') && (r < 'a' || r > 'z') && (r < 'A' || r > 'Z')
	})
}
