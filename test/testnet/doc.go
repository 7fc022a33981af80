// Package testnet runs a test inside a sealed network, with no route out.
//
// The test's own network namespace plays the host. Two more lie behind it:
//
//	host      wan0  198.51.100.2/24, 2001:db8:1::2/64    default routes
//	          lan0  192.168.77.1/24, fd00:77::1/64
//	          lo    127.0.0.53:53, the stub in /etc/resolv.conf
//	internet  203.0.113.0/24 (also under 64:ff9b::/96), 2001:db8:2::/64, 198.51.100.1
//	LAN       192.168.77.128/25, fd00:77::10, and link-local 169.254.77.10
//
// A test starts with [Enter], which runs it again in there under the same uid,
// root or not. Whatever the test then starts, nsbox included, is inside too:
//
//	func TestFetch(t *testing.T) {
//		world := testnet.Enter(t)
//		if world == nil {
//			return // the test has just run inside
//		}
//		world.ServeHTTPS(t, "api.example.org", handler)
//		// run nsbox with --allow api.example.org:443, trusting world.CAFile(t)
//	}
package testnet
