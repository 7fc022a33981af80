package main

import (
	"context"

	"github.com/nsbox/nsbox/pkg/secret"
	_ "github.com/nsbox/nsbox/pkg/secret/proxy" // the servers' own sandboxes then need no child
)

func runSecretProxy(context.Context, []string) error { return secret.RunChild() }
