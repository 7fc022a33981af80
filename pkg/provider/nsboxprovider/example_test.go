package nsboxprovider_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/nsbox/nsbox/pkg/provider"
	"github.com/nsbox/nsbox/pkg/provider/nsboxprovider"
)

// script stands for what a model wrote, given a description of three tools.
const script = `
owed = {}
for invoice in host.call("unpaid_invoices", args["customer"]):
    rate = host.call("euro_rate", invoice["currency"])
    owed[invoice["id"]] = round(invoice["amount"] * rate, 2)

largest = max(owed, key=owed.get)
host.call("send_reminder", largest)
{"total": sum(owed.values()), "reminded": largest}
`

type invoice struct {
	ID       string  `json:"id"`
	Currency string  `json:"currency"`
	Amount   float64 `json:"amount"`
}

func tools() map[string]provider.Func {
	return map[string]provider.Func{
		"unpaid_invoices": provider.TypedFunc(func(_ context.Context, customer string) ([]invoice, error) {
			return []invoice{{customer + "-1", "USD", 200}, {customer + "-2", "GBP", 160}}, nil
		}),
		"euro_rate": provider.TypedFunc(func(_ context.Context, currency string) (float64, error) {
			if rate, ok := map[string]float64{"USD": 0.9, "GBP": 1.2}[currency]; ok {
				return rate, nil
			}
			return 0, fmt.Errorf("no rate for %s", currency)
		}),
		"send_reminder": provider.TypedFunc(func(_ context.Context, id string) (bool, error) {
			fmt.Println("reminder sent for", id)
			return true, nil
		}),
	}
}

// A Python script with no network combines three host functions and returns a value.
func Example() {
	ctx := context.Background()
	python, err := nsboxprovider.NewPython(ctx, nsboxprovider.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer python.Close()
	registry, err := provider.NewRegistry(python)
	if err != nil {
		log.Fatal(err)
	}

	outcome, err := provider.Execute(ctx, registry, provider.LevelOS, provider.Request{
		Language:  provider.Python,
		Program:   script,
		Args:      map[string]string{"customer": "acme"},
		Functions: tools(),
		Egress:    provider.EgressDenied,
		Budget:    provider.Budget{WallClock: 10 * time.Second, MaxCalls: 20},
	})
	if err != nil {
		log.Fatal(err)
	}
	if !outcome.OK {
		log.Fatal(outcome.Err)
	}
	fmt.Printf("%s after %d calls\n", outcome.Value, outcome.Detail.Calls)
	// Output:
	// reminder sent for acme-2
	// {"total":372.0,"reminded":"acme-2"} after 4 calls
}
