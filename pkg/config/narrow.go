package config

// A DeniedError says that a request asked for more than its ceiling allows.
type DeniedError struct {
	Key    string
	Reason string
}

func (e *DeniedError) Error() string { return e.Key + ": " + e.Reason }
