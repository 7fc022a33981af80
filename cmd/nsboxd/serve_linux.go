package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/internal/server"
	"github.com/nsbox/nsbox/internal/version"
	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

type serveFlags struct {
	server.Options
	endpoint
	instance string
	private  bool
	trusting bool
	level    slog.Level
}

func (f *serveFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.address, "listen", "", "serve on `unix:PATH` or ADDR:PORT (default a socket in the state directory)")
	flags.StringVar(&f.certFile, "tls-cert", "", "serve HTTPS with the certificate chain in `FILE`")
	flags.StringVar(&f.keyFile, "tls-key", "", "the `FILE` of that certificate's key")
	flags.StringVar(&f.instance, "instance", "default", "the `NAME` under which sandboxes and tokens outlast a restart")
	flags.BoolVar(&f.private, "private", false, "serve the parent alone: exit when stdin ends, and remove the sandboxes")
	flags.BoolVar(&f.trusting, "trust-requests", false, "with --private, make the config a default and no ceiling")
	flags.StringSliceVar(&f.Hosts, "allow-host", nil, "accept `NAME` in the Host header, beside localhost and addresses")
	flags.StringSliceVar(&f.Origins, "allow-origin", nil, "accept requests with the Origin `URL`")
	flags.StringSliceVar(&f.Images, "allow-image", nil, "let requests use, pull and remove the image `REF`, which may end in *")
	flags.StringSliceVar(&f.Snapshots, "allow-snapshot", nil, "let requests make, use and remove the snapshot `NAME`, which may end in *")
	flags.IntVar(&f.PoolSize, "pool", nsbox.DefaultPoolSize, "keep `N` fresh sandboxes ready, and as many for each language in use")
	flags.StringSliceVar(&f.Preload, "preload", nil, "import `MODULE` in the runtime's ready interpreters")
	flags.IntVar(&f.MaxActive, "max-active", 64, "work on at most `N` requests at once")
	flags.IntVar(&f.MaxQueue, "max-queue", 256, "let at most `N` more wait; the rest get 429")
	flags.IntVar(&f.MaxSandboxes, "max-sandboxes", 256, "keep at most `N` long-lived sandboxes running")
	parsedFlag(flags, &f.MaxBody, parseCap, "max-body", "32M", "the largest JSON body, as a `SIZE`")
	parsedFlag(flags, &f.MaxUpload, parseCap, "max-upload", "4G", "the largest file or image upload, as a `SIZE`")
	parsedFlag(flags, &f.QueueTimeout, parseWait, "queue-timeout", "10s", "answer 429 to a request that has waited for `TIME`")
	parsedFlag(flags, &f.KeepEnded, parseWait, "keep-ended", "24h", "remove a sandbox `TIME` after its end")
	parsedFlag(flags, &f.DrainDelay, parseWait, "drain-delay", "0s", "on SIGTERM, fail /readyz but go on serving for `TIME`")
	parsedFlag(flags, &f.DrainTimeout, parseWait, "drain-timeout", "60s", "then give open requests `TIME` to finish")
	flags.TextVar(&f.level, "log-level", slog.LevelInfo, "log from `LEVEL` up: debug, info, warn or error")
}

func parsedFlag[T any](flags *pflag.FlagSet, value *T, parse func(string) (T, error), name, byDefault, usage string) {
	*value, _ = parse(byDefault)
	flags.Func(name, usage+" (default "+byDefault+")", func(text string) (err error) {
		*value, err = parse(text)
		return err
	})
}

func parseCap(text string) (int64, error) {
	size, err := config.ParseSize(text)
	switch {
	case size == nsbox.Unlimited:
		return math.MaxInt64, nil
	case size == 0 && err == nil:
		return 0, errors.New("it must be above 0")
	}
	return size, err
}

// parseWait tells "unlimited" from 0, which a limit need not.
func parseWait(text string) (time.Duration, error) {
	const century = 100 * 365 * 24 * time.Hour
	if size, _ := config.ParseSize(text); size == nsbox.Unlimited {
		return century, nil
	}
	return config.ParseDuration(text)
}

func (f *serveFlags) settle(flags *pflag.FlagSet) error {
	switch {
	case min(f.PoolSize, f.MaxQueue, f.MaxSandboxes) < 0 || f.MaxActive < 1:
		return errors.New("--max-active must be at least 1, and --pool, --max-queue and --max-sandboxes at least 0")
	case len(f.Preload) > 0 && f.Ceiling.Runtime.Language == "":
		return errors.New("--preload needs a --runtime")
	case f.private && flags.Changed("instance"):
		return errors.New("a --private server has no --instance, since nothing outlasts it")
	case f.trusting && (!f.private || f.address != ""):
		return errors.New("--trust-requests gives callers all of this user's files, so it needs --private and no --listen")
	}
	if f.trusting {
		f.Trust, f.Images, f.Snapshots = f.checkHiddenFrom, []string{"*"}, []string{"*"}
	}
	if f.private && !flags.Changed("log-level") {
		f.level = slog.LevelError
	}
	if f.private && !flags.Changed("drain-timeout") {
		f.DrainTimeout = 0
	}
	f.Log = slog.New(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: f.level}))
	return nil
}

func runServe(ctx context.Context, args []string) (err error) {
	var f serveFlags
	flags := newFlags("serve [flags]")
	f.register(flags)
	configFlags := config.NewFlags(renamingFlags{flags, "listen", "sandbox-listen"})
	if err := parse(flags, args, 0, 0); err != nil {
		return err
	}
	if f.Ceiling, f.Timeout, err = readCeiling(configFlags); err != nil {
		return err
	}
	if err := cmp.Or(f.settle(flags), useLeanInit()); err != nil {
		return err
	}
	// A reader of our output that has gone must not cut the clean-up short.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	var instance *server.Instance
	if f.private {
		ctx = untilInputEnds(ctx)
		instance, err = server.PrivateInstance()
	} else {
		instance, err = server.OpenInstance(f.instance)
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, instance.Close()) }()
	return f.serve(ctx, instance)
}

func untilInputEnds(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		_, _ = io.Copy(io.Discard, os.Stdin)
	}()
	return ctx
}

func (f *serveFlags) serve(ctx context.Context, instance *server.Instance) error {
	defer f.close()
	if err := f.open(instance.Dir, f.private); err != nil {
		return err
	}
	if err := f.checkHiddenFrom(f.Ceiling); err != nil {
		return err
	}
	f.Token, f.TokenOptional = f.token, f.socket != ""
	f.Hosts = append(f.Hosts, f.names...)
	api, err := server.New(nsbox.WithBuildLog(ctx, os.Stderr), instance, f.Options)
	if err != nil {
		return err
	}
	ready, _ := json.Marshal(struct {
		URL       string `json:"url"`
		Pid       int    `json:"pid"`
		Version   string `json:"version"`
		TokenFile string `json:"tokenFile,omitempty"`
	}{f.url, os.Getpid(), version.String(), f.tokenFile})
	fmt.Printf("%s\n", ready)
	_, _ = daemon.SdNotify(true, daemon.SdNotifyReady)
	return api.Serve(ctx, f.listener)
}
