package overlay

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
)

const ledgerHeader = "nsbox ledger 1"

// A ledger holds what earlier commits did to each path. It is stored as lines
// of text with quoted paths, since JSON cannot hold every file name.
type ledger map[string]receipt

type receipt struct {
	// ctime is the host file's after the commit, or pending.
	ctime int64

	// sum is the checksum of what was committed, or noSum for a directory whose
	// entries alone were changed.
	sum string
}

const (
	pending = -1 // a commit was about to change this directory, and did not finish
	noSum   = "-"
)

// stamp sets a path's ctime and keeps its sum.
func (l ledger) stamp(name string, ctime int64) {
	r, ok := l[name]
	if !ok {
		r.sum = noSum
	}
	l[name] = receipt{ctime, r.sum}
}

func (w *Workspace) loadLedger() error {
	if w.ledger == nil || w.Ledger != "" {
		w.ledger = ledger{}
	}
	if w.Ledger == "" {
		return nil
	}
	data, err := os.ReadFile(w.Ledger)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	header, body, _ := strings.Cut(string(data), "\n")
	if header != ledgerHeader {
		return fmt.Errorf("%s: unknown format %.40q", w.Ledger, header)
	}
	for line := range strings.Lines(body) {
		ctime, rest, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		sum, quoted, _ := strings.Cut(rest, " ")
		nanos, errTime := strconv.ParseInt(ctime, 10, 64)
		name, errName := strconv.Unquote(quoted)
		if errTime != nil || errName != nil {
			return fmt.Errorf("%s: damaged line %.80q", w.Ledger, line)
		}
		w.ledger[name] = receipt{nanos, sum}
	}
	return nil
}

func (w *Workspace) saveLedger() error {
	if w.Ledger == "" {
		return nil
	}
	data := bytes.NewBufferString(ledgerHeader + "\n")
	for name, r := range w.ledger {
		fmt.Fprintf(data, "%d %s %q\n", r.ctime, r.sum, name)
	}
	file, err := os.OpenFile(w.Ledger+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = data.WriteTo(file)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), w.Ledger)
}
