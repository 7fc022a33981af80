package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/nsbox/nsbox/internal/notation"
	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/image"
	"github.com/nsbox/nsbox/pkg/image/fetch"
)

func runImage(ctx context.Context, args []string) error {
	return dispatch(ctx, "nsbox image", []command{
		{"pull", "Store an image from a registry", pullImage},
		{"import", "Store an image from an OCI layout or a docker save archive", importImage},
		{"ls", "List the stored images", listImages},
		{"rm", "Remove images", removeImages},
	}, args)
}

// fetchFlags adds the flags that pull and import share. Its result runs one of
// those with them, and prints the references that were stored.
func fetchFlags(flags *pflag.FlagSet) func(func(fetch.Options) ([]image.Info, error)) error {
	maxSize := flags.String("max-size", "64G", "refuse an image that unpacks to more than `SIZE`")
	quiet := flags.BoolP("quiet", "q", false, "show no progress")
	return func(run func(fetch.Options) ([]image.Info, error)) (err error) {
		var options fetch.Options
		if options.MaxSize, err = config.ParseSize(*maxSize); err != nil {
			return fmt.Errorf("--max-size: %w", err)
		} else if options.MaxSize <= 0 {
			return errors.New("--max-size must be above 0")
		}
		meter := progressMeter{terminal: term.IsTerminal(2)}
		if !*quiet {
			options.Progress = meter.show
		}
		infos, err := run(options)
		meter.finish()
		for _, info := range infos {
			fmt.Println(image.Familiar(info.Reference))
		}
		return err
	}
}

func pullImage(ctx context.Context, args []string) error {
	flags := newFlags("image pull [flags] REF")
	withOptions := fetchFlags(flags)
	plainHTTP := flags.Bool("plain-http", false, "allow a registry without TLS")
	if err := parse(flags, args, 1, 1); err != nil {
		return err
	}
	return withOptions(func(options fetch.Options) ([]image.Info, error) {
		options.PlainHTTP = *plainHTTP
		info, err := fetch.Pull(ctx, flags.Arg(0), options)
		if err != nil {
			return nil, err
		}
		return []image.Info{info}, nil
	})
}

func importImage(ctx context.Context, args []string) error {
	flags := newFlags("image import [flags] DIR|ARCHIVE|- [REF]")
	withOptions := fetchFlags(flags)
	if err := parse(flags, args, 1, 2); err != nil {
		return err
	}
	return withOptions(func(options fetch.Options) ([]image.Info, error) {
		if flags.Arg(0) == "-" {
			return fetch.ImportArchive(ctx, os.Stdin, flags.Arg(1), options)
		}
		return fetch.Import(ctx, flags.Arg(0), flags.Arg(1), options)
	})
}

func listImages(_ context.Context, args []string) error {
	flags := newFlags("image ls [--json]")
	asJSON := flags.Bool("json", false, "print JSON")
	if err := parse(flags, args, 0, 0); err != nil {
		return err
	}
	infos, err := image.List()
	if err != nil {
		return err
	}
	if *asJSON {
		return json.NewEncoder(os.Stdout).Encode(infos)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "REFERENCE\tID\tSIZE\tSTORED")
	for _, info := range infos {
		fmt.Fprintf(table, "%s\t%.12s\t%s\t%s\n", image.Familiar(info.Reference), strings.TrimPrefix(info.ID, "sha256:"),
			notation.Size(info.Size), info.Stored.Local().Format(time.DateTime))
	}
	return table.Flush()
}

func removeImages(_ context.Context, args []string) error {
	flags := newFlags("image rm REF...")
	if err := parse(flags, args, 1, math.MaxInt); err != nil {
		return err
	}
	var err error
	for _, reference := range flags.Args() {
		err = errors.Join(err, image.Remove(reference))
	}
	return err
}

// A progressMeter redraws one line on a terminal, and elsewhere prints a line
// now and then.
type progressMeter struct {
	terminal bool
	shown    time.Time
	layer    int
}

func (m *progressMeter) show(p fetch.Progress) {
	interval, format := 5*time.Second, "%s\n"
	if m.terminal {
		interval, format = 100*time.Millisecond, "\r%s\x1b[K"
	}
	if p.Layer == m.layer && p.Done < p.Total && time.Since(m.shown) < interval {
		return
	}
	m.shown, m.layer = time.Now(), p.Layer
	fmt.Fprintf(os.Stderr, format, fmt.Sprintf("layer %d of %d: %s of %s", p.Layer, p.Layers, notation.Size(p.Done), notation.Size(p.Total)))
}

func (m *progressMeter) finish() {
	if m.terminal && m.layer > 0 {
		fmt.Fprintln(os.Stderr)
	}
}
